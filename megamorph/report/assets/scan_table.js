// The quality control table. Its input is ScanTableData in components.py.
// Only one page of rows is in the document, so it is as fast with 10,000 scans as with 50.
function initializeScanTable(root, { columns, rows, thumbnails }) {
  const PAGE_SIZE = 12;
  const MAX_UNWRAPPED_LENGTH = 24;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const view = { sortColumn: 0, sortDirection: 1, pageIndex: 0 };
  const findColumnIndex = (key) => columns.findIndex((column) => column.key === key);
  const [idColumn, stateColumn] = [findColumnIndex("id"), findColumnIndex("state")];
  const thumbnailColumn = idColumn + 1;

  const searchInput = createElement("input", {
    type: "search",
    placeholder: "ID, site or message",
    oninput: () => renderPage(0),
  });
  const previousButton = createElement("button", { onclick: () => renderPage(view.pageIndex - 1) }, "Previous");
  const nextButton = createElement("button", { onclick: () => renderPage(view.pageIndex + 1) }, "Next");
  const rangeOutput = createElement("output");
  const dialog = createElement("dialog", { onclick: () => dialog.close() });
  const headers = columns.map(({ title, description }, index) =>
    createElement("th", {}, createElement("button", { title: description, onclick: () => sortRows(index) }, title)),
  );
  const thumbnailHeader = createElement("th", {}, thumbnails.length ? "Slices" : "");
  const headerRow = createElement("tr", {}, ...headers.toSpliced(thumbnailColumn, 0, thumbnailHeader));
  const table = createElement("table", {}, createElement("thead", {}, headerRow));
  root.append(
    createElement("div", { className: "controls" }, searchInput, previousButton, nextButton, rangeOutput),
    createElement("div", { className: "scroll-container" }, table),
    dialog,
  );

  // Missing values come last in both directions.
  function sortRows(column) {
    view.sortDirection = column === view.sortColumn ? -view.sortDirection : 1;
    view.sortColumn = column;
    rows.sort(({ cells: { [column]: a } }, { cells: { [column]: b } }) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return view.sortDirection * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
    renderPage(0);
  }

  function renderThumbnail(row) {
    if (row.thumbnail_index === null) return "";
    const scanId = row.cells[idColumn];
    const imageProperties = { src: thumbnails[row.thumbnail_index], alt: `Slices of ${scanId}` };
    const openDialog = () => {
      dialog.replaceChildren(createElement("b", {}, scanId), createElement("img", imageProperties));
      dialog.showModal();
    };
    return createElement("img", { ...imageProperties, onclick: openDialog });
  }

  function renderCell(row, column) {
    const value = row.cells[column];
    const text = typeof value === "number" ? value.toFixed(columns[column].decimals) : (value ?? "");
    let className = "";
    if (column === stateColumn) className = value;
    else if (row.outlier_columns.includes(column)) className = "outlier";
    else if (text.length > MAX_UNWRAPPED_LENGTH) className = "wrap-text";
    return createElement("td", { className }, text);
  }

  // Each scan is a tbody, with a second table row if it has a message.
  function renderRow(row) {
    const cells = row.cells.map((_, column) => renderCell(row, column));
    cells.splice(thumbnailColumn, 0, createElement("td", { rowSpan: row.message ? 2 : 1 }, renderThumbnail(row)));
    const body = createElement("tbody", {}, createElement("tr", {}, ...cells));
    if (row.message) {
      const spacer = createElement("td", { colSpan: thumbnailColumn });
      const properties = { className: "wrap-text note", colSpan: columns.length - thumbnailColumn };
      body.append(createElement("tr", {}, spacer, createElement("td", properties, row.message)));
    }
    return body;
  }

  function renderPage(pageIndex) {
    const query = searchInput.value.trim().toLowerCase();
    const matchesQuery = (value) => typeof value === "string" && value.toLowerCase().includes(query);
    const matchingRows = rows.filter((row) => matchesQuery(row.message) || row.cells.some(matchesQuery));
    const start = pageIndex * PAGE_SIZE;
    const end = Math.min(start + PAGE_SIZE, matchingRows.length);
    view.pageIndex = pageIndex;
    for (const body of [...table.tBodies]) body.remove();
    table.append(...matchingRows.slice(start, end).map(renderRow));
    rangeOutput.value = matchingRows.length ? `${start + 1} to ${end} of ${matchingRows.length}` : "No scan matches";
    previousButton.disabled = pageIndex === 0;
    nextButton.disabled = end === matchingRows.length;
    headers.forEach((header, column) => {
      header.ariaSort = column !== view.sortColumn ? "none" : view.sortDirection > 0 ? "ascending" : "descending";
    });
  }

  renderPage(0);
}
