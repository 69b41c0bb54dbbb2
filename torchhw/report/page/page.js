// Draws the curves that trace_page.py has put into the page. No optimizer is stepped here.
// Every change of a slider, a tick box or the zoom calls draw(), which draws the whole page from them.
// Users' text goes into textContent only, because plotly would read it as markup.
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
const MOST_CONTOUR_POINTS = 3000; // at one level; only a function that ripples faster than the grid has more
const LEVEL_SAMPLES = 40; // the contours' heights are chosen from this many points along each axis

// These frame the runs as in the picture. trace_layout.py explains each.
const [FAR, FEW_STEPS, OPENING_ROWS, FRAMES_AWAY, PRECISION, ROUNDING, CONTOUR_SHARES] = data.framing;

const ARROWS = { ArrowLeft: ["x", -1], ArrowRight: ["x", 1], ArrowDown: ["y", -1], ArrowUp: ["y", 1] };
const ZOOM_KEYS = { "+": 1, "=": 1, "-": -1 };
const KEY_SHARE = 0.1; // a key moves the edges of a frame by this share of its size

// On a touch screen a swipe scrolls the page, until the reader picks a tool above a panel.
const isTouch = matchMedia("(pointer: coarse)").matches;
const CONFIG = {
  responsive: true,
  displaylogo: false,
  displayModeBar: true,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d"]],
  doubleClick: false, // we handle it
  showTips: false,
};

const stepLabels = Array.from({ length: data.steps + 1 }, (_, step) => String(step));
const sliders = {
  lr: data.lr,
  coefficient: data.coefficient,
  step: { name: "step", labels: stepLabels, start: data.steps },
};
const stopOf = (id) => find(`#${id}`).valueAsNumber;
const entries = data.runs.map((run) => addForRun(run, "#entry", "#legend"));
const rows = data.runs.map((run) => addForRun(run, "#row", "tbody"));

// What the reader has done to each panel: `zoom` is the frame chosen, and `tool` is what a drag does.
const panels = { paths: {}, losses: {} };

function addForRun(run, template, parent) {
  const element = find(template).content.firstElementChild.cloneNode(true);
  find(".key", element).textContent = MARKERS[run.marker][1];
  find(".key", element).style.color = run.color;
  return find(parent).appendChild(element);
}

// Numbers

// The reverse of _packed in trace_page.py.
function unpack(text, count) {
  const numbers = new Float64Array(Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0)).buffer);
  const length = numbers.length / count;
  return Array.from({ length: count }, (_, i) => Array.from(numbers.subarray(i * length, (i + 1) * length)));
}

const clip = (value, least, greatest) => Math.min(Math.max(value, least), greatest);
const drawable = (value) => clip(value, -FAR, FAR);
const extent = (values) =>
  values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

function rounded(value) {
  const short = Number(value.toPrecision(6));
  const isPlain = short === 0 || (Math.abs(short) >= 1e-4 && Math.abs(short) < 1e6);
  return isPlain ? String(short) : short.toExponential();
}

// Each run's curve at the sliders' stops. With one variable, a path lies on the function's graph.
function currentCurves() {
  const view = data.views[stopOf("lr") * data.coefficient.labels.length + stopOf("coefficient")];
  return view.curves.map((index, place) => {
    const { settings, outcome, columns } = data.curves[index];
    const [f, ...coordinates] = unpack(columns, 1 + data.variables.length);
    const [x, y] = [...coordinates, f].slice(0, 2).map((column) => column.map(drawable));
    const visible = find("input", entries[place]).checked;
    const diverged = outcome === "diverges";
    const layers = view.layers[place];
    return { ...data.runs[place], settings, outcome, diverged, visible, layers, f, coordinates, x, y };
  });
}

// Framing

// The numbers of one column that a panel must hold. A diverged run counts only if nothing else is shown.
function inScale(curves, column) {
  const counted = curves.filter((curve) => data.steps <= FEW_STEPS || !curve.diverged);
  const parts = counted.length
    ? counted.map((curve) => curve[column])
    : curves.map((curve) => curve[column].slice(0, OPENING_ROWS));
  return parts.flat().map(drawable);
}

// A range for each list of numbers that holds it with a margin.
function rangesAround(...columns) {
  const extents = columns.map(extent);
  const widest = Math.max(...extents.map(([low, high]) => high - low));
  return extents.map(([low, high]) => {
    const margin = Math.max(0.15 * (high - low), widest ? 0.1 * widest : 0.5 * (1 + Math.abs(low)));
    return [low - margin, high + margin];
  });
}

function fitPaths(curves) {
  if (!hasOneVariable) {
    const [x, y] = rangesAround(inScale(curves, "x"), inScale(curves, "y"));
    return { x: data.limits.x ?? x, y: data.limits.y ?? y };
  }
  const x = data.limits.x ?? rangesAround(inScale(curves, "x"))[0];
  const isInside = (value) => x[0] <= value && value <= x[1];
  const graph = grid.heights.filter((height, i) => isInside(grid.x[i]) && !Number.isNaN(height));
  const reached = curves.flatMap((curve) => curve.y.filter((_, i) => isInside(curve.x[i])));
  const heights = [...graph, ...reached];
  return { x, y: data.limits.y ?? rangesAround(heights.length ? heights : [0])[0] };
}

// The losses get a log scale, unless one is negative. Plotly takes a log scale's range as powers of ten.
function fitLosses(curves) {
  const span = Math.max(data.steps, 1);
  const x = [-0.03 * span, 1.03 * span];
  const values = inScale(curves, "f");
  if (curves.some(({ f }) => f.some((value) => value < -ROUNDING * Math.abs(f[0])))) {
    return { x, y: rangesAround(values)[0], type: "linear" };
  }
  const positive = values.filter((value) => value > 0);
  const [least, top] = positive.length ? extent(positive) : [1, 1];
  return { x, y: [Math.max(least, top * PRECISION) / 3, top * 10].map(Math.log10), type: "log" };
}

// Contours

const [gridX, gridY] = data.ticks.map((text) => unpack(text, 1)[0]);
const grid = { x: gridX, y: gridY, heights: unpack(data.heights, 1)[0] };
const heightAt = (i, j) => grid.heights[j * grid.x.length + i];
let lastContours = {}; // kept, because the step slider does not change the frame

// The index of the grid's cell that holds this value, or of the nearest cell.
function cellOf(ticks, value) {
  const next = ticks.findIndex((tick) => tick > value);
  return next < 0 ? ticks.length - 2 : Math.max(next - 1, 0);
}

// Heights that divide the frame into the shares that trace_layout.py gives.
function contourLevels(frame) {
  const cells = (ticks, [low, high]) =>
    Array.from({ length: LEVEL_SAMPLES }, (_, k) => cellOf(ticks, low + ((high - low) * k) / (LEVEL_SAMPLES - 1)));
  const columns = cells(grid.x, frame.x);
  const samples = cells(grid.y, frame.y).flatMap((j) =>
    columns.map((i) => (heightAt(i, j) + heightAt(i + 1, j + 1)) / 2),
  );
  const sorted = samples.filter(Number.isFinite).sort((a, b) => a - b);
  return [...new Set(CONTOUR_SHARES.map((share) => sorted[Math.floor(share * sorted.length)]))];
}

// All the contours in the frame as one line, with a null between each two.
function contours(frame) {
  const key = JSON.stringify(frame);
  if (lastContours.key !== key) {
    const points = contourLevels(frame).flatMap((level) => joined(crossings(frame, level)));
    const along = (axis) => points.map((point) => point && point[axis]);
    lastContours = { key, line: { x: along("x"), y: along("y") } };
  }
  return lastContours.line;
}

// Marching squares: a contour crosses each edge of a cell whose ends lie on different sides of its level.
// Each crossing lists its neighbours, which are the crossings that the contour reaches next.
function crossings(frame, level) {
  const found = new Map();
  const crossing = (i, j, nextI, nextJ) => {
    const [here, there] = [heightAt(i, j), heightAt(nextI, nextJ)];
    if ((here < level) === (there < level)) return null;
    const share = (level - here) / (there - here);
    const edge = `${i} ${j} ${nextI}`;
    if (!found.has(edge)) {
      const between = (ticks, from, to) => ticks[from] + share * (ticks[to] - ticks[from]);
      const inCells = { i: i + share * (nextI - i), j: j + share * (nextJ - j) };
      found.set(edge, { x: between(grid.x, i, nextI), y: between(grid.y, j, nextJ), ...inCells, neighbours: [] });
    }
    return found.get(edge);
  };
  const [left, right] = frame.x.map((value) => cellOf(grid.x, value));
  const [bottom, top] = frame.y.map((value) => cellOf(grid.y, value));
  for (let j = bottom; j <= top; j++) {
    for (let i = left; i <= right; i++) {
      const [a, b, c, d] = [heightAt(i, j), heightAt(i + 1, j), heightAt(i + 1, j + 1), heightAt(i, j + 1)];
      // This also skips a cell with a NaN, which lies outside the function's domain.
      if (!(Math.min(a, b, c, d) < level && level <= Math.max(a, b, c, d))) continue;
      const edges = [[i, j, i + 1, j], [i + 1, j, i + 1, j + 1], [i, j + 1, i + 1, j + 1], [i, j, i, j + 1]];
      const points = edges.map((edge) => crossing(...edge)).filter(Boolean); // two or four
      points.forEach((point, k) => point.neighbours.push(points[k % 2 ? k - 1 : k + 1]));
    }
  }
  return [...found.values()];
}

// Join crossings into long lines, which plotly draws far faster than many short ones.
// The lines that have an end are followed from it first, and the closed loops remain.
function joined(points) {
  const lines = [];
  for (let point of [...points.filter((each) => each.neighbours.length === 1), ...points]) {
    if (!point.neighbours.length) continue;
    const line = [point];
    while (point.neighbours.length) {
      const next = point.neighbours.pop();
      next.neighbours.splice(next.neighbours.indexOf(point), 1);
      line.push(next);
      point = next;
    }
    if (!isThinLoop(line)) lines.push([null, ...line]);
  }
  return lines.flat().slice(0, MOST_CONTOUR_POINTS);
}

// Where a valley is narrower than the grid, its contour breaks into loops around minima that do not exist.
// So a loop is drawn only if it is about two cells wide: its area must exceed half a cell for each crossing.
function isThinLoop(line) {
  const twiceArea = line.slice(1).reduce((sum, next, k) => sum + line[k].i * next.j - next.i * line[k].j, 0);
  return line[0] === line.at(-1) && Math.abs(twiceArea) < line.length;
}

// Drawing

// A run's line through the given steps, with a large marker at the slider's step. A null step is a gap.
// The line is wider for each of the `layers` later lines that lie along it.
function runLine(curve, steps, xOf, yOf, layers) {
  const [current, small] = [stopOf("step"), data.steps <= MOST_MARKED_STEPS ? 4 : 0];
  const along = (valueOf) => steps.map((step) => (step === null ? null : valueOf(step)));
  return {
    x: along(xOf),
    y: along(yOf),
    mode: "lines+markers",
    visible: curve.visible,
    opacity: curve.diverged ? 0.55 : 1,
    line: { color: curve.color, width: (curve.diverged ? 1 : 1.8) + 3.5 * layers, simplify: false },
    marker: {
      symbol: MARKERS[curve.marker][0],
      size: steps.map((step) => (step === current ? 12 + 4 * layers : small)),
      opacity: 1,
      line: { width: 0 },
    },
    customdata: steps.map((step) => [step, curve.f[step]]),
    hovertemplate: "step %{customdata[0]}<br>f = %{customdata[1]:.6g}<extra></extra>",
  };
}

const stepsSoFar = (curve) => [...curve.f.slice(0, stopOf("step") + 1).keys()];

// A diverged run would cover the frame in stripes. So its moves between two points that are both far outside
// are left out, apart from its first few moves and its latest one. Zooming out brings them back.
function stepsWithGaps(curve, frame) {
  const isFarAlong = (axis, step) => {
    const [low, high] = frame[axis];
    return Math.abs(curve[axis][step] - (low + high) / 2) > FRAMES_AWAY * (high - low);
  };
  const isFar = (step) => isFarAlong("x", step) || isFarAlong("y", step);
  const steps = stepsSoFar(curve);
  const isStripe = (step) => step > FEW_STEPS && step < steps.length - 1 && isFar(step - 1) && isFar(step);
  return curve.diverged ? steps.flatMap((step) => (isStripe(step) ? [null, step] : [step])) : steps;
}

function drawPanel(id, lines, frame, xaxis, yaxis) {
  const axis = ({ title, ...rest }, range) => ({
    zeroline: false,
    showline: true,
    mirror: true,
    linecolor: "#888",
    exponentformat: "power",
    title: { text: title, standoff: 8 },
    range: [...range], // plotly writes into it
    ...rest,
  });
  const layout = {
    showlegend: false,
    margin: { t: 28, r: 12, b: 48, l: 60 },
    dragmode: panels[id].tool ?? (isTouch ? false : "zoom"),
    xaxis: axis(xaxis, frame.x),
    yaxis: axis(yaxis, frame.y),
  };
  Plotly.react(id, lines, layout, CONFIG);
}

function drawPaths(curves, frame) {
  const background = hasOneVariable ? { x: grid.x, y: grid.heights } : contours(frame);
  const lines = [
    { ...background, mode: "lines", line: { color: "#c4c4c4", width: 1 }, hoverinfo: "skip" },
    ...curves.map((curve) =>
      runLine(curve, stepsWithGaps(curve, frame), (step) => curve.x[step], (step) => curve.y[step], curve.layers),
    ),
  ];
  const [across, up = "f"] = data.variables; // they are identifiers, so they hold no markup
  drawPanel("paths", lines, frame, { title: across, showgrid: false }, { title: up, showgrid: false });
}

function drawLosses(curves, frame) {
  // A log scale has no place for 0, so such a loss is drawn far below the panel.
  const least = frame.type === "log" ? 10 ** (frame.y[0] - 10) : -FAR;
  const height = (curve) => (step) => clip(curve.f[step], least, FAR);
  const lines = curves.map((curve) => runLine(curve, stepsSoFar(curve), (step) => step, height(curve), 0));
  const xaxis = { title: "step", dtick: frame.x[1] - frame.x[0] < 11 ? 1 : undefined };
  drawPanel("losses", lines, frame, xaxis, { title: "f", type: frame.type, minorloglabels: "none" });
}

const pointText = (parts) => `(${[...parts, ...(data.hasHiddenVariables ? ["…"] : [])].join(", ")})`;

// Fill in a run's entry in the legend and its row of the table.
function describe({ label, settings, outcome, diverged, coordinates, f }, place) {
  const [step, row] = [stopOf("step"), rows[place]];
  const isReached = step < f.length;
  const hasNamesake = data.runs.some((run, other) => run.label === label && other !== place);
  find(".name", entries[place]).textContent = hasNamesake ? `${label}, ${settings}` : label;
  find(".label", row).textContent = label;
  find(".settings", row).textContent = settings;
  find(".point", row).textContent = isReached ? pointText(coordinates.map((column) => rounded(column[step]))) : "";
  find(".value", row).textContent = isReached ? rounded(f[step]) : "";
  find(".verdict", row).textContent = isReached || !f.length ? outcome : `not finite at step ${f.length}`;
  find(".verdict", row).classList.toggle("diverges", diverged);
}

function draw() {
  for (const [id, slider] of Object.entries(sliders)) {
    const label = slider.labels[stopOf(id)];
    find(`output[for=${id}]`).textContent = label;
    find(`#${id}`).setAttribute("aria-valuetext", label);
  }
  const curves = currentCurves();
  curves.forEach(describe);
  const shown = curves.filter((curve) => curve.visible && curve.f.length);
  const frameOf = (id, fit) => {
    const panel = panels[id];
    if (shown.length) panel.fitted = fit(shown); // with nothing to fit, the frame stays as it was
    const keepsScale = panel.zoom?.type === panel.fitted.type; // a range of logarithms does not fit another axis
    return keepsScale && panel.zoom ? panel.zoom : { ...panel.fitted, x: (panel.zoom ?? panel.fitted).x };
  };
  drawPaths(curves, frameOf("paths", fitPaths));
  drawLosses(curves, frameOf("losses", fitLosses));
}

// The reader's actions

// Plotly reports the reader's changes of the layout, but not those that draw() makes.
function noteChange(id, change) {
  const { xaxis, yaxis } = find(`#${id}`).layout;
  if (change.dragmode) panels[id].tool = change.dragmode;
  if (Object.keys(change).some((key) => key.includes("axis.range"))) {
    panels[id].zoom = { x: [...xaxis.range], y: [...yaxis.range], type: panels[id].fitted.type };
    draw();
  }
}

// The arrow keys move the frame of the panel that has the focus, and + and - zoom it.
function moveByKey(id, event) {
  const [[moved, way] = [], inward = 0] = [ARROWS[event.key], ZOOM_KEYS[event.key]];
  if (!(moved || inward) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const rangeOf = (axis) => {
    const [low, high] = find(`#${id}`).layout[`${axis}axis`].range;
    const [unit, shift] = [KEY_SHARE * (high - low), axis === moved ? way : 0];
    return [low + unit * (shift + inward), high + unit * (shift - inward)];
  };
  Plotly.relayout(id, { "xaxis.range": rangeOf("x"), "yaxis.range": rangeOf("y") });
}

function fit(ids = Object.keys(panels)) {
  for (const id of ids) panels[id].zoom = panels[id].tool = undefined;
  draw();
}

function showAsTraced() {
  for (const [id, slider] of Object.entries(sliders)) {
    const max = slider.labels.length - 1;
    find(`label[for=${id}]`).textContent = slider.name;
    Object.assign(find(`#${id}`), { min: 0, max, value: slider.start, disabled: max === 0 });
  }
  fit();
}

document.title = find("h1").textContent = data.title;
find("#variables").textContent = pointText(data.variables);
find("#seen").textContent = `after ${data.steps} ${data.steps === 1 ? "step" : "steps"}`;
find("#note").hidden = data.variables.length <= 2;
showAsTraced();

find("#fit").addEventListener("click", () => fit());
find("#as-traced").addEventListener("click", showAsTraced);
document.addEventListener("input", draw);
window.addEventListener("pageshow", (event) => event.persisted && draw()); // after the Back button
for (const id of Object.keys(panels)) {
  find(`#${id}`).on("plotly_relayout", (change) => noteChange(id, change));
  find(`#${id}`).addEventListener("keydown", (event) => moveByKey(id, event));
  find(`#${id}`).on("plotly_doubleclick", () => fit([id]));
}
