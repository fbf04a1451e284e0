"use strict";
const byId = (id) => document.getElementById(id);
const [result, timelines] = JSON.parse(byId("data").textContent);
const COLOURS = {
  copy: "#0969da", reduce: "#8250df", transfer: "#1b7c83", collective: "#bf3989",
  post: "#d4a72c", wait: "#6e7781", other: "#afb8c1",
};
const ALARM = "#cf222e";
const ROW = 26;
const PAD = 20;
// Browsers cannot scroll further than about this many pixels.
const MAX_EXTENT = 15e6;
const HINT = "Point at a step to read it. Each step stands to the right of all that it waits for.";
const scroller = byId("scroller");
const canvas = byId("canvas");

let lanes = [], arrows = [], laneByName = new Map();
let witness = []; // [lane, index] of the chosen finding's steps
let rows = [], rowOf = new Map(), columns = 0, step = 0, gutter = 0;

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

const left = (column) => gutter + PAD + column * step - scroller.scrollLeft;
const middle = (row) => PAD + row * ROW + ROW / 2 - scroller.scrollTop;
const centre = ([lane, index]) => [left(lanes[lane].marks[index][0]) + step / 2, middle(rowOf.get(lane))];

function layOut() {
  const marked = new Set(witness.map(([lane]) => lane));
  const narrow = byId("focus").checked && marked.size > 0;
  rows = [...lanes.keys()].filter((lane) => lanes[lane].marks.length && (!narrow || marked.has(lane)));
  rowOf = new Map(rows.map((lane, row) => [lane, row]));
  step = Math.min(Number(byId("zoom").value), MAX_EXTENT / (columns + 1));
  byId("extent").style.width = `${gutter + 2 * PAD + columns * step}px`;
  byId("extent").style.height = `${2 * PAD + rows.length * ROW}px`;
  draw();
}

function line(pen, from, to) {
  pen.beginPath();
  pen.moveTo(...from);
  pen.lineTo(...to);
  pen.stroke();
}

function draw() {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
  const visible = [...rows.keys()].filter((row) => middle(row) > -ROW && middle(row) < height + ROW);
  const stripe = (row, end) => {
    pen.fillStyle = row % 2 ? "#fff" : "#f6f8fa";
    pen.fillRect(0, middle(row) - ROW / 2, end, ROW);
  };
  for (const row of visible) stripe(row, width);

  pen.strokeStyle = "#d4a72c70";
  for (const ends of byId("arrows").checked ? arrows : []) {
    if (!ends.every(([lane]) => rowOf.has(lane))) continue;
    const [from, to] = ends.map(centre);
    const shown = ([x, y]) => x > 0 && x < width && y > 0 && y < height;
    if (shown(from) || shown(to)) line(pen, from, to);
  }
  for (const row of visible) {
    for (const [column, shape, , runs] of lanes[rows[row]].marks) {
      const x = left(column);
      if (x < -step || x > width) continue;
      const half = shape === "post" || shape === "wait" ? 4 : 8;
      pen.globalAlpha = runs ? 1 : 0.25;
      pen.fillStyle = COLOURS[shape];
      pen.fillRect(x + step * 0.15, middle(row) - half, Math.max(1, step * 0.7), 2 * half);
    }
  }
  pen.globalAlpha = 1;
  pen.strokeStyle = pen.fillStyle = ALARM;
  pen.lineWidth = 2;
  pen.font = "bold 12px system-ui, sans-serif";
  witness.map(centre).forEach(([x, y], n, points) => {
    pen.setLineDash([5, 4]);
    if (n > 0) line(pen, points[n - 1], [x, y]);
    pen.setLineDash([]);
    pen.strokeRect(x - step / 2 - 1, y - 11, step + 2, 22);
    pen.fillText(n + 1, x + step / 2 + 4, y - 10);
  });

  pen.clearRect(0, 0, gutter, height);
  const marked = new Set(witness.map(([lane]) => lane));
  for (const row of visible) {
    stripe(row, gutter);
    pen.font = `${marked.has(rows[row]) ? "bold " : ""}12px system-ui, sans-serif`;
    pen.fillStyle = marked.has(rows[row]) ? ALARM : "#424a53";
    pen.fillText(lanes[rows[row]].name, 12, middle(row), gutter - 16);
  }
}

function reveal() {
  if (witness.length) {
    const points = witness.map(centre);
    // Centres the whole witness if it fits, or else its first step.
    const offset = (axis, start, end) => {
      const values = points.map((point) => point[axis]).sort((a, b) => a - b);
      const [low, high] = [values[0], values.at(-1)];
      return (high - low < end - start - 2 * ROW ? (low + high) / 2 : points[0][axis]) - (start + end) / 2;
    };
    scroller.scrollBy(offset(0, gutter, scroller.clientWidth), offset(1, 0, scroller.clientHeight));
  }
  draw();
}

function choose(finding, button) {
  byId("findings").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", "false");
  button.setAttribute("aria-pressed", "true");
  const drawn = finding.witness.filter((site) => laneByName.has(site.lane));
  witness = drawn.map((site) => [laneByName.get(site.lane), site.index]);
  layOut();
  reveal();
}

function show(position) {
  const report = result.reports[position];
  const findings = result.findings.filter((finding) => finding.report === position);
  const count = findings.length + report.omitted;
  byId("verdict").textContent = count ? `${count} finding${count > 1 ? "s" : ""}` : "No findings";
  byId("verdict").className = count ? "faulty" : "";
  byId("subject").textContent = result.reports.length > 1 ? "" : report.subject;
  byId("notes").replaceChildren();
  for (const note of report.notes) add(byId("notes"), "li", note);
  if (report.omitted) add(byId("notes"), "li", `${report.omitted} findings are not listed`);

  ({ lanes, arrows } = timelines[position] ?? { lanes: [], arrows: [] });
  laneByName = new Map(lanes.map((lane, number) => [lane.name, number]));
  columns = lanes.reduce((most, lane) => lane.marks.reduce((m, [x]) => Math.max(m, x + 1), most), 0);
  gutter = Math.min(300, 28 + 7 * lanes.reduce((most, lane) => Math.max(most, lane.name.length), 0));
  const shapes = new Set(lanes.flatMap((lane) => lane.marks.map(([, shape]) => shape)));
  byId("legend").replaceChildren();
  for (const shape of Object.keys(COLOURS).filter((shape) => shapes.has(shape))) {
    add(byId("legend"), "i").style.background = COLOURS[shape];
    add(byId("legend"), "span", shape);
  }
  witness = [];
  byId("focus").checked = count > 0 && lanes.length * ROW > scroller.clientHeight;
  byId("findings").replaceChildren();
  for (const finding of findings) {
    const button = add(byId("findings"), "button");
    add(button, "b", finding.kind);
    add(button, "span", finding.message);
    finding.witness.forEach((site, n) => {
      const where = site.line ? ` (line ${site.line})` : "";
      add(button, "code", `${n + 1}. ${site.lane} #${site.index}${where}: ${site.task}`);
    });
    button.onclick = () => choose(finding, button);
  }
  layOut();
  byId("findings").firstChild?.click();
}

scroller.onscroll = draw;
scroller.onpointermove = (event) => {
  const box = scroller.getBoundingClientRect();
  const [x, y] = [event.clientX - box.left, event.clientY - box.top];
  const lane = lanes[rows[Math.round((y - middle(0)) / ROW)]];
  const column = Math.floor((x - left(0)) / step);
  const steps = (x > gutter && lane ? lane.marks : []).flatMap(([at, , text, runs], index) =>
    at === column ? [`${lane.name} #${index}: ${text}${runs ? "" : " (never runs)"}`] : []);
  byId("detail").textContent = steps.join(" | ") || HINT;
};
byId("focus").onchange = byId("zoom").oninput = () => { layOut(); reveal(); };
byId("arrows").onchange = draw;
byId("detail").textContent = HINT;
result.reports.forEach((report) => add(byId("reports"), "option", `${report.sound ? "sound" : "faulty"}: ${report.subject}`));
byId("reports").hidden = result.reports.length < 2;
byId("reports").selectedIndex = Math.max(0, result.reports.findIndex((report) => !report.sound));
byId("reports").onchange = () => show(byId("reports").selectedIndex);
new ResizeObserver(draw).observe(scroller);
if (result.reports.length) show(byId("reports").selectedIndex);
