// Draws the curves that trace_page.py has put into the page. No optimizer is stepped here.
// Users' text goes into textContent only: plotly would read it as markup.
"use strict";

const find = (selector, parent = document) => parent.querySelector(selector);
const data = JSON.parse(find("#data").textContent);
const hasOneVariable = data.variables.length === 1;

// From matplotlib's markers, to plotly's symbol and a character for the table.
const MARKERS = {
  o: ["circle", "●"],
  s: ["square", "■"],
  "^": ["triangle-up", "▲"],
  D: ["diamond", "◆"],
  v: ["triangle-down", "▼"],
  P: ["cross", "✚"],
  X: ["x", "✖"],
  "*": ["star", "★"],
  "<": ["triangle-left", "◀"],
};
const MOST_MARKED_STEPS = 200; // on a longer path, only the last point has a marker
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d"]],
  doubleClick: "reset",
};

const stepLabels = Array.from({ length: data.steps + 1 }, (_, step) => String(step));
const sliders = {
  lr: data.lr,
  coefficient: data.coefficient,
  step: { name: "step", labels: stepLabels, start: data.steps },
};
const stopOf = (id) => find(`#${id}`).valueAsNumber;
const rows = data.runs.map(addRow);

function addRow(run) {
  const row = find("#row").content.firstElementChild.cloneNode(true);
  find(".label", row).textContent = run.label;
  find(".key", row).textContent = MARKERS[run.marker][1];
  find(".key", row).style.color = run.color;
  return find("tbody").appendChild(row);
}

// The reverse of _packed in trace_page.py.
function unpack(text, count) {
  const numbers = new Float64Array(Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0)).buffer);
  const length = numbers.length / count;
  return Array.from({ length: count }, (_, i) => Array.from(numbers.subarray(i * length, (i + 1) * length)));
}

const clip = (value, least, greatest) => Math.min(Math.max(value, least), greatest);
const inRange = (value) => clip(value, -data.far, data.far);

function rounded(value) {
  const short = Number(value.toPrecision(6));
  const isPlain = short === 0 || (Math.abs(short) >= 1e-4 && Math.abs(short) < 1e6);
  return isPlain ? String(short) : short.toExponential();
}

function fillRow(row, { settings, diverged, x, y, f }, step) {
  const last = f.length - 1;
  const isReached = step <= last;
  const point = hasOneVariable ? [x[step]] : [x[step], y[step]];
  let verdict = diverged ? "diverges" : "";
  if (!isReached) verdict = last < 0 ? "refuses these settings" : `not finite at step ${last + 1}`;
  find(".settings", row).textContent = settings;
  find(".point", row).textContent = isReached ? `(${point.map(rounded).join(", ")})` : "";
  find(".value", row).textContent = isReached ? rounded(f[step]) : "";
  find(".verdict", row).textContent = verdict;
}

// A run's line, with a large marker at the slider's step. `layers` later lines lie along it.
function line(place, curve, x, y, step, layers) {
  const run = data.runs[place];
  const small = data.steps <= MOST_MARKED_STEPS ? 4 : 0;
  return {
    x,
    y,
    mode: "lines+markers",
    visible: find("input", rows[place]).checked,
    opacity: curve.diverged ? 0.55 : 1,
    line: { color: run.color, width: (curve.diverged ? 1 : 1.8) + 3.5 * layers, simplify: false },
    marker: {
      symbol: MARKERS[run.marker][0],
      size: x.map((_, i) => (i === step ? 12 + 4 * layers : small)),
      opacity: 1,
      line: { width: 0 },
    },
    customdata: curve.f,
    hovertemplate: "step %{pointNumber}<br>f = %{customdata:.6g}<extra></extra>",
  };
}

const title = (text) => ({ text, standoff: 8 });

function layout(xaxis, yaxis) {
  const axis = { zeroline: false, showline: true, mirror: true, linecolor: "#888", exponentformat: "power" };
  return {
    showlegend: false,
    margin: { t: 28, r: 12, b: 52, l: 72 },
    // The reader's own zoom is kept until the range that we ask for changes.
    uirevision: JSON.stringify([xaxis.range, yaxis.range]),
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
}

function drawPaths(view, curves, step) {
  const frame = data.frames[view.frame];
  const [x, y] = unpack(frame.columns, 2);
  const background = { x, y, mode: "lines", line: { color: "#c4c4c4", width: 1 }, hoverinfo: "skip" };
  const paths = curves.map((curve, place) => {
    const shown = (column) => column.slice(0, Math.min(step + 1, view.inReach[place])).map(inRange);
    return line(place, curve, shown(curve.x), shown(curve.y), step, view.layers[place]);
  });
  const [across, up = "f"] = data.variables; // identifiers, so free of markup
  const axes = layout(
    { title: title(across), range: [...frame.x], showgrid: false },
    { title: title(up), range: [...frame.y], showgrid: false },
  );
  Plotly.react("paths", [background, ...paths], axes, CONFIG);
}

function drawLosses({ floor, bottom, top, label }, curves, step) {
  const height = (value) => clip(value - floor, bottom * 1e-10, top * 1e10); // finite on a log scale
  const losses = curves.map((curve, place) => {
    const heights = curve.f.slice(0, step + 1).map(height);
    return line(place, curve, [...heights.keys()], heights, step, 0);
  });
  const span = Math.max(data.steps, 1);
  const axes = layout(
    { title: title("step"), range: [-0.03 * span, 1.03 * span], dtick: span <= 10 ? 1 : undefined },
    { title: title(label), type: "log", minorloglabels: "none", range: [Math.log10(bottom), Math.log10(top)] },
  );
  Plotly.react("losses", losses, axes, CONFIG);
}

function draw() {
  for (const [id, slider] of Object.entries(sliders)) {
    const label = slider.labels[stopOf(id)];
    find(`output[for=${id}]`).textContent = label;
    find(`#${id}`).setAttribute("aria-valuetext", label);
  }
  const step = stopOf("step");
  const view = data.views[stopOf("lr") * data.coefficient.labels.length + stopOf("coefficient")];
  const curves = view.curves.map((place) => {
    const [x, y, f] = unpack(data.curves[place].columns, 3);
    return { ...data.curves[place], x, y, f };
  });
  curves.forEach((curve, place) => fillRow(rows[place], curve, step));
  drawPaths(view, curves, step);
  drawLosses(view.loss, curves, step);
}

function showAsTraced() {
  for (const [id, slider] of Object.entries(sliders)) {
    const max = slider.labels.length - 1;
    find(`label[for=${id}]`).textContent = slider.name;
    Object.assign(find(`#${id}`), { min: 0, max, value: slider.start, disabled: max === 0 });
  }
  draw();
}

document.title = find("h1").textContent = data.title;
find("#variables").textContent = `(${data.variables.join(", ")})`;
find("#note").hidden = !data.hasMoreVariables;
find("#as-traced").addEventListener("click", showAsTraced);
document.addEventListener("input", draw);
showAsTraced();
