// Three orthogonal slices of a background image, with one selectable overlay. Each layer has its own grid.
// Its input is SliceViewerData in components.py.
async function initializeSliceViewer(root, data) {
  const PLANES = [
    { horizontalAxis: 1, verticalAxis: 2, leftLabel: "P" },
    { horizontalAxis: 0, verticalAxis: 2, leftLabel: "L" },
    { horizontalAxis: 0, verticalAxis: 1, leftLabel: "L" },
  ];
  const PIXELS_PER_MM = 2;
  const KEY_STEP_MM = 2;
  const { background, overlays, lower_bounds: lower, upper_bounds: upper } = data;
  const formatValue = (value) => String(Number(value.toPrecision(2)));
  const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const getExtent = (axis) => upper[axis] - lower[axis];

  for (const layer of [background, ...overlays]) {
    const stream = new Blob([decodeBase64(layer.levels)]).stream().pipeThrough(new DecompressionStream("deflate"));
    layer.levels = new Uint8Array(await new Response(stream).arrayBuffer());
    layer.color_table = decodeBase64(layer.color_table);
  }

  // Return a layer's level at a world position: of the nearest voxel, or by trilinear interpolation.
  function sampleLevel({ levels, shape: [nx, ny, nz], world_to_voxel: affine }, [x, y, z], interpolate) {
    const i = affine[0] * x + affine[1] * y + affine[2] * z + affine[3];
    const j = affine[4] * x + affine[5] * y + affine[6] * z + affine[7];
    const k = affine[8] * x + affine[9] * y + affine[10] * z + affine[11];
    if (i < -0.5 || j < -0.5 || k < -0.5 || i >= nx - 0.5 || j >= ny - 0.5 || k >= nz - 0.5) return 0;
    if (!interpolate) return levels[(Math.round(i) * ny + Math.round(j)) * nz + Math.round(k)];
    const [i0, j0, k0] = [Math.max(Math.floor(i), 0), Math.max(Math.floor(j), 0), Math.max(Math.floor(k), 0)];
    const [iStride, jStride, kStride] = [i0 < nx - 1 ? ny * nz : 0, j0 < ny - 1 ? nz : 0, k0 < nz - 1 ? 1 : 0];
    const lerp = (start, end, fraction) => start + (end - start) * Math.max(fraction, 0);
    const sampleLine = (offset) => lerp(levels[offset], levels[offset + kStride], k - k0);
    const samplePlane = (offset) => lerp(sampleLine(offset), sampleLine(offset + jStride), j - j0);
    const origin = (i0 * ny + j0) * nz + k0;
    return Math.round(lerp(samplePlane(origin), samplePlane(origin + iStride), i - i0));
  }

  const overlaySelect = createElement("select", { ariaLabel: "Overlay", onchange: handleOverlayChange });
  for (const name of [...overlays.map((overlay) => overlay.name), "No overlay"]) {
    overlaySelect.append(createElement("option", {}, name));
  }
  const opacityInput = createElement("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    value: 0.85,
    oninput: renderViewer,
  });
  const colorBar = createElement("canvas", { className: "color-bar", width: 255, height: 1 });
  const legend = createElement("span");
  const positionOutput = createElement("output");
  const overlayCaption = createElement("p", { className: "note" });
  const getSelectedOverlay = () => overlays[overlaySelect.selectedIndex];
  let position = [...data.initial_position];

  const planes = PLANES.filter((plane) => getExtent(plane.horizontalAxis) > 0 && getExtent(plane.verticalAxis) > 0);
  for (const plane of planes) plane.canvas = createSliceCanvas(plane);
  const opacityLabel = createElement("label", {}, "Opacity ", opacityInput);
  root.append(
    createElement("div", { className: "slice-row" }, ...planes.map(({ canvas }) => canvas)),
    createElement("div", { className: "controls" }, overlaySelect, opacityLabel, legend, positionOutput),
    overlayCaption,
  );

  function createSliceCanvas({ horizontalAxis, verticalAxis }) {
    const [width, height] = [horizontalAxis, verticalAxis].map((axis) => Math.round(getExtent(axis) * PIXELS_PER_MM));
    const canvas = createElement("canvas", { width, height, tabIndex: 0 });
    canvas.style.flex = `${width} 1 0`;
    canvas.onpointerdown = canvas.onpointermove = ({ buttons, offsetX, offsetY }) => {
      if (!buttons) return;
      position[horizontalAxis] = lower[horizontalAxis] + (offsetX / canvas.clientWidth) * getExtent(horizontalAxis);
      position[verticalAxis] = upper[verticalAxis] - (offsetY / canvas.clientHeight) * getExtent(verticalAxis);
      renderViewer();
    };
    const keyDirections = {
      ArrowLeft: [horizontalAxis, -1],
      ArrowRight: [horizontalAxis, 1],
      ArrowDown: [verticalAxis, -1],
      ArrowUp: [verticalAxis, 1],
    };
    canvas.onkeydown = (event) => {
      if (!keyDirections[event.key]) return;
      event.preventDefault();
      const [axis, sign] = keyDirections[event.key];
      position[axis] += sign * KEY_STEP_MM;
      renderViewer();
    };
    return canvas;
  }

  function handleOverlayChange() {
    const overlay = getSelectedOverlay();
    legend.replaceChildren();
    overlayCaption.textContent = overlay?.caption ?? "";
    if (overlay && !overlay.is_label_image) {
      const nonzeroLevelColors = new Uint8ClampedArray(overlay.color_table.slice(4));
      colorBar.getContext("2d").putImageData(new ImageData(nonzeroLevelColors, 255), 0, 0);
      legend.append(formatValue(overlay.min_value), colorBar, formatValue(overlay.max_value));
    }
    if (overlay?.peak) position = [...overlay.peak];
    renderViewer();
  }

  function renderSlice({ canvas, horizontalAxis, verticalAxis, leftLabel }, overlay) {
    const opacityPerAlpha = opacityInput.valueAsNumber / 255;
    const context = canvas.getContext("2d");
    const image = context.createImageData(canvas.width, canvas.height);
    const point = [...position];
    for (let row = 0, pixelOffset = 0; row < canvas.height; row++) {
      point[verticalAxis] = upper[verticalAxis] - (row + 0.5) / PIXELS_PER_MM;
      for (let column = 0; column < canvas.width; column++, pixelOffset += 4) {
        point[horizontalAxis] = lower[horizontalAxis] + (column + 0.5) / PIXELS_PER_MM;
        const gray = background.color_table[4 * sampleLevel(background, point, true)];
        const colorOffset = overlay ? 4 * sampleLevel(overlay, point, overlay.interpolate) : 0;
        const opacity = colorOffset && overlay.color_table[colorOffset + 3] * opacityPerAlpha;
        for (let channel = 0; channel < 3; channel++) {
          const color = colorOffset ? overlay.color_table[colorOffset + channel] : gray;
          image.data[pixelOffset + channel] = gray + (color - gray) * opacity;
        }
        image.data[pixelOffset + 3] = 255;
      }
    }
    context.putImageData(image, 0, 0);

    const crosshairX = Math.round((position[horizontalAxis] - lower[horizontalAxis]) * PIXELS_PER_MM);
    const crosshairY = Math.round((upper[verticalAxis] - position[verticalAxis]) * PIXELS_PER_MM);
    context.fillStyle = "#7fd4ffaa";
    context.fillRect(crosshairX, 0, 1, canvas.height);
    context.fillRect(0, crosshairY, canvas.width, 1);
    context.fillStyle = "#ddd";
    context.font = "16px sans-serif";
    context.fillText(leftLabel, 8, 22);
  }

  function describePosition(overlay) {
    const [x, y, z] = position.map(Math.round);
    const coordinates = `x ${x}, y ${y}, z ${z} (${data.coordinate_label})`;
    const level = overlay ? sampleLevel(overlay, position, false) : 0;
    if (!level) return coordinates;
    const value = overlay.min_value + ((level - 1) / 254) * (overlay.max_value - overlay.min_value);
    return `${coordinates}, value ${overlay.is_label_image ? Math.round(value) : formatValue(value)}`;
  }

  function renderViewer() {
    position = position.map((coordinate, axis) => Math.min(Math.max(coordinate, lower[axis]), upper[axis]));
    const overlay = getSelectedOverlay();
    for (const plane of planes) renderSlice(plane, overlay);
    positionOutput.value = describePosition(overlay);
  }

  if (!overlays[0]?.peak) overlaySelect.selectedIndex = overlays.length;
  handleOverlayChange();
}
