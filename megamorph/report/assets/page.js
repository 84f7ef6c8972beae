// User-supplied text enters the document only through append(), which does not parse it as HTML.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Copying the data URI here avoids storing each image twice.
for (const link of document.querySelectorAll("a.download-link")) {
  link.href = link.closest("figure").querySelector("img").src;
}

// In a notebook's iframe, following an anchor would load the notebook itself.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  };
}

const WIDGET_INITIALIZERS = { "slice-viewer": initializeSliceViewer, "scan-table": initializeScanTable };
for (const figure of document.querySelectorAll("[data-widget]")) {
  const data = JSON.parse(figure.querySelector("script").textContent);
  WIDGET_INITIALIZERS[figure.dataset.widget](figure.querySelector("div"), data);
}
