"use strict";
// Text from the model is only ever set with textContent. Only the rows in view are drawn, so size costs nothing.

const DATA = JSON.parse(document.getElementById("data").textContent);
const BOX = { width: 140, height: 34 };
const STEP = { column: 150, row: 50 };
const MARGIN = 24;
const FAR = 60; // rows. A longer edge is two stubs, until one of its ends is selected.
const SPARE_ROWS = 8;

const byId = (id) => document.getElementById(id);
let selected = null;
let zoom = 1;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const label = (node) => node.op.replace(/^(aten|prims|cutlass_ops)\./, "").replace("convert_element_type", "cast").split(".")[0];
const isRelated = (node) => selected !== null && (selected.change === null ? node.name === selected.name : node.change === selected.change);

class Pane {
  constructor(side) {
    this.side = side;
    [this.count, this.view, this.svg, this.map] = ["span", ".view", "svg", "canvas"].map((part) => byId(side).querySelector(part));
    this.view.addEventListener("scroll", () => this.draw());
    this.map.addEventListener("click", (event) => this.centre((event.offsetY / this.map.clientHeight) * this.height));
    this.svg.addEventListener("click", (event) => {
      const box = event.target.closest(".node");
      if (box) select(this.named.get(box.dataset.name), this);
    });
  }

  load(graph) {
    this.nodes = graph[this.side];
    this.named = new Map(this.nodes.map((node) => [node.name, node]));
    this.edges = this.nodes.flatMap((to) => to.inputs.map((name) => [this.named.get(name), to]));
    this.width = this.height = 0;
    for (const node of this.nodes) {
      node.pane = this;
      node.x = MARGIN + BOX.width / 2 + node.column * STEP.column;
      node.y = MARGIN + node.row * STEP.row;
      this.width = Math.max(this.width, node.x + BOX.width / 2 + MARGIN);
      this.height = Math.max(this.height, node.y + BOX.height + MARGIN);
    }
    this.count.textContent = `${this.nodes.length} nodes`;
    this.view.scrollTop = 0;
  }

  resize() {
    const middle = this.scale ? (this.view.scrollTop + this.view.clientHeight / 2) / this.scale : 0;
    this.scale = zoom * Math.min(1, Math.max(0.5, Math.min(...panes.map((pane) => (pane.view.clientWidth - 2) / pane.width))));
    this.svg.setAttribute("viewBox", `0 0 ${this.width} ${this.height}`);
    this.svg.setAttribute("width", this.width * this.scale);
    this.svg.setAttribute("height", this.height * this.scale);
    this.centre(middle);
  }

  centre(y, x = this.width / 2) {
    this.view.scrollTo(x * this.scale - this.view.clientWidth / 2, y * this.scale - this.view.clientHeight / 2);
    this.draw();
  }

  draw() {
    const top = this.view.scrollTop / this.scale;
    const bottom = top + this.view.clientHeight / this.scale;
    const [first, last] = [top - SPARE_ROWS * STEP.row, bottom + SPARE_ROWS * STEP.row];
    const isNear = (node) => node.y >= first && node.y <= last;
    this.svg.replaceChildren();
    for (const [from, to] of this.edges) {
      const isChosen = from === selected || to === selected;
      const isWhole = to.row - from.row <= FAR || isChosen;
      if (isWhole ? from.y <= last && to.y >= first : isNear(from) || isNear(to)) this.drawEdge(from, to, isWhole, isChosen);
    }
    for (const node of this.nodes.filter(isNear)) this.drawNode(node);
    this.drawMap(top, bottom);
  }

  drawEdge(from, to, isWhole, isChosen) {
    const [start, end, rows] = [from.y + BOX.height, to.y, to.row - from.row];
    let path = `M${from.x} ${start} C${from.x} ${start + 9} ${to.x} ${end - 9} ${to.x} ${end}`;
    if (!isWhole) {
      path = `M${from.x + 30} ${start} l14 13 M${to.x + 30} ${end} l14 -13`;
    } else if (rows > 1) {
      // It runs down a margin, where no box can hide it or seem to be on it.
      const inset = 3 + ((from.row * 7) % (MARGIN - 6));
      const lane = from.x + to.x < this.width ? inset : this.width - inset;
      const isClear = rows <= 4 && !this.nodes.some((node) => node.row > from.row && node.row < to.row && Math.abs(node.x - to.x) < BOX.width / 2 + 4);
      path = isClear
        ? `M${from.x} ${start} C${from.x} ${start + 9} ${to.x} ${start + 7} ${to.x} ${start + 16} V${end}`
        : `M${from.x} ${start} C${from.x} ${start + 12} ${lane} ${start} ${lane} ${start + 18} V${end - 18} C${lane} ${end} ${to.x} ${end - 12} ${to.x} ${end}`;
    }
    add(this.svg, "path", { d: path, class: `edge${isWhole ? "" : " far"}${isChosen ? " related" : ""}` });
  }

  drawNode(node) {
    const state = node === selected ? "selected" : isRelated(node) ? "related" : "";
    const isInput = node.op === "input";
    const box = add(this.svg, "g", {
      class: `node ${node.mark} ${isInput ? "input" : ""} ${state}`,
      transform: `translate(${node.x} ${node.y})`,
      "data-name": node.name,
    });
    add(box, "title", {}, [node.op, node.result, node.module, node.note].filter(Boolean).join("\n"));
    add(box, "rect", { x: -BOX.width / 2, width: BOX.width, height: BOX.height, rx: 5 });
    add(box, "text", { y: 14 }, cut(isInput ? node.name : label(node).replace("_scaled_dot_product", "sdpa"), 18));
    add(box, "text", { y: 28 }, cut(node.result.replaceAll(", ", ","), 21));
  }

  drawMap(top, bottom) {
    const pen = this.map.getContext("2d");
    const colours = getComputedStyle(document.documentElement);
    const ratio = this.map.height / this.height;
    pen.clearRect(0, 0, this.map.width, this.map.height);
    for (const mark of ["replaced", "skipped", "ours"]) {
      pen.fillStyle = colours.getPropertyValue(`--${mark}-edge`);
      for (const node of this.nodes) if (node.mark === mark) pen.fillRect(3, node.y * ratio, 8, Math.max(1, BOX.height * ratio));
    }
    pen.strokeStyle = colours.getPropertyValue("--focus");
    pen.lineWidth = 2;
    pen.strokeRect(1, top * ratio, this.map.width - 2, Math.max(3, (bottom - top) * ratio));
  }
}

const panes = [new Pane("before"), new Pane("after")];
const [before, after] = panes;

// The other pane goes to what the node became, or came from. The pane that was clicked stays where it is.
function select(node, clicked = null) {
  selected = node;
  for (const pane of panes) {
    const related = pane.nodes.filter(isRelated);
    const shown = pane === node.pane ? node : (related.find((each) => each.mark === "ours") ?? related[related.length >> 1]);
    if (shown && pane !== clicked) pane.centre(shown.y, shown.x);
    else pane.draw();
  }
  describe(node);
}

function describe(node) {
  const details = byId("details");
  const opsIn = (pane) => pane.nodes.filter(isRelated).map(label).join(", ");
  details.replaceChildren();
  const rows = {
    node: `${node.name} = ${node.op}${node.result && ` → ${node.result}`}`,
    [node.mark === "ours" ? "kernel" : "reason"]: node.note,
    replaces: node.change !== null && node.pane === after && opsIn(before),
    became: node.change !== null && node.pane === before && opsIn(after),
    source: [node.source, node.module && `in ${node.module}`].filter(Boolean).join(" "),
    line: DATA.lines[node.source],
  };
  for (const [name, text] of Object.entries(rows).filter(([, text]) => text)) {
    add(details, "dt", {}, name);
    add(details, "dd", {}, text);
  }
  if (node.inputs.length) {
    add(details, "dt", {}, "reads");
    const list = add(details, "dd");
    for (const name of node.inputs) add(list, "button", { class: "source" }, name).onclick = () => select(node.pane.named.get(name));
  }
}

// Goes on from the selected node through these, round and round.
function step(nodes, direction) {
  const at = nodes.indexOf(selected);
  const next = at < 0 ? (direction > 0 ? 0 : nodes.length - 1) : (at + direction + nodes.length) % nodes.length;
  byId("found").textContent = nodes.length ? `${next + 1} of ${nodes.length}` : "none";
  if (nodes.length) select(nodes[next]);
}

const isCall = (node) => node.mark === "ours" || node.mark === "skipped";

function show(index) {
  byId("graph").selectedIndex = index;
  selected = null;
  byId("details").replaceChildren();
  for (const pane of panes) pane.load(DATA.graphs[index]);
  resize(1);
  step(after.nodes.filter(isCall), 1);
}

function resize(factor) {
  zoom = Math.min(3, Math.max(0.15, zoom * factor));
  for (const pane of panes) pane.resize();
}

function search(direction) {
  const words = byId("search").value.trim().toLowerCase();
  const matches = (node) => [node.name, node.op, node.module, node.source, node.note].some((text) => text.toLowerCase().includes(words));
  if (words) step([...after.nodes, ...before.nodes.filter((node) => node.mark === "replaced")].filter(matches), direction);
}

// A row of a table names its calls by their file and line, and by their op.
function goToRow(button) {
  const op = button.closest("tr").cells[1].textContent;
  const isThere = (node) => node.source.split(/[\\/]/).pop() === button.textContent;
  for (const fits of [(node) => isThere(node) && (node.op === op || label(node) === op), isThere]) {
    const index = DATA.graphs.findIndex((graph) => graph.after.some(fits));
    if (index < 0) continue;
    show(index);
    selected = null;
    step(after.nodes.filter(fits), 1);
    return byId("graphs").scrollIntoView();
  }
}

if (DATA.graphs.length) {
  byId("graph").onchange = (event) => show(event.target.selectedIndex);
  byId("previous").onclick = () => step(after.nodes.filter(isCall), -1);
  byId("next").onclick = () => step(after.nodes.filter(isCall), 1);
  byId("smaller").onclick = () => resize(1 / 1.4);
  byId("larger").onclick = () => resize(1.4);
  byId("search").onkeydown = (event) => void (event.key === "Enter" && search(event.shiftKey ? -1 : 1));
  for (const button of byId("calls").querySelectorAll("button")) button.onclick = () => goToRow(button);
  addEventListener("resize", () => resize(1));
  show(0);
}
