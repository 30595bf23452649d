// Corrections, kept as strokes so that `kpconv apply` can reach the points that this page lacks.
"use strict";

const EVERYWHERE = [-1e30, 1e30];
const LAS_CODES = { water: 9, rail: 10, road: 11, wire: 14, pylon: 15, bridge: 17 };

// Where a view sees a point: across, up, and how deep.
function project({ axes, eye, perspective }, x, y, z) {
  const [dx, dy, dz] = [x - eye[0], y - eye[1], z - eye[2]];
  const [u, v, depth] = axes.map(([a, b, c]) => dx * a + dy * b + dz * c);
  return perspective ? [u / depth, v / depth, depth] : [u, v, depth];
}

// data/edits.py must pick the very same points.
function covered(stroke, positions) {
  const { path, radius, depths, heights } = stroke, rows = [];
  const [low, high] = [Math.min, Math.max].map((end) => [0, 1].map((a) => end(...path.map((p) => p[a]))));
  for (let i = 0; i < positions.length / 3; i++) {
    const z = positions[3 * i + 2];
    const [u, v, depth] = project(stroke, positions[3 * i], positions[3 * i + 1], z);
    if (!(depth >= depths[0] && depth <= depths[1] && z >= heights[0] && z <= heights[1])) continue;
    if (u < low[0] - radius || u > high[0] + radius || v < low[1] - radius || v > high[1] + radius) continue;
    let inside = false;
    path.forEach(([bu, bv], k) => {
      const [au, av] = path.at(radius === null ? k - 1 : Math.max(k - 1, 0)), [du, dv] = [bu - au, bv - av];
      if (radius === null) {
        if ((av > v) !== (bv > v) && u < au + (v - av) * du / dv) inside = !inside;
      } else {
        const along = Math.max(0, Math.min(1, ((u - au) * du + (v - av) * dv) / (du * du + dv * dv || 1)));
        inside ||= Math.hypot(u - au - along * du, v - av - along * dv) <= radius;
      }
    });
    if (inside) rows.push(i);
  }
  return rows;
}

class Corrections {
  // `layer` has a name for each of the file's classes, then one for no class, then the added ones.
  constructor(page, layer) {
    Object.assign(this, { page, layer, none: layer.names.length - 1, added: new Map(), done: [], saved: [] });
    byId("undo").onclick = () => this.undo();
    byId("save").onclick = () => this.save();
    byId("add").onclick = () => this.addClass(byId("new-name").value.trim());
    onbeforeunload = (event) => { if (this.isUnsaved) event.preventDefault(); };
    this.listClasses();
    this.update("");
  }

  get isUnsaved() {
    return this.done.length !== this.saved.length || this.done.some((edit, k) => edit !== this.saved[k]);
  }

  listClasses() {
    const options = () => this.layer.names.map((name, k) => new Option(name, k));
    byId("from").replaceChildren(new Option("any shown", -1), ...options());
    byId("to").replaceChildren(...options().filter((_, k) => k !== this.none));
  }

  addClass(name) {
    const { layer } = this;
    if (!name || layer.names.includes(name)) return this.update("Give the new class a name of its own.");
    const taken = [...scene.codes, ...[...this.added.values()].flat()];
    const free = [LAS_CODES[name.toLowerCase()], ...Array.from({ length: 999 }, (_, k) => 23 + k)];
    const code = free.find((each) => each && !taken.includes(each));
    layer.colors.push(scene.spareColors[this.added.size % scene.spareColors.length]);
    layer.names.push(name);
    layer.counts[layer.names.length - 1] = 0;
    this.added.set(name, [code]);
    this.listClasses();
    byId("to").value = layer.names.length - 1;
    this.update(`${name} has the code ${code}.`);
  }

  // `shape` is a view, a path on it, and a brush's radius or null.
  stroke(shape) {
    const { layer } = this, [from, to] = [+byId("from").value, +byId("to").value];
    if (byId("to").value === "") return this.update("Add a class first.");
    const places = [...layer.names.keys()].filter((k) => from < 0 ? !layer.hidden[k] : k === from);
    const sources = places.map((k) => k === this.none ? null : layer.names[k]);
    const stroke = { ...shape, heights: this.page.heights, sources, target: layer.names[to] };
    const rows = covered(stroke, this.page.positions).filter((i) => places.includes(layer.values[i]));
    this.done.push({ stroke, rows, before: rows.map((i) => layer.values[i]) });
    this.assign(rows, () => to);
    this.update(`${rows.length.toLocaleString("en")} points are now ${layer.names[to]}.`);
  }

  undo() {
    const last = this.done.pop();
    if (last) this.assign(last.rows, (k) => last.before[k]);
    this.update("");
  }

  assign(rows, placeOf) {
    const { values, counts } = this.layer;
    rows.forEach((i, k) => {
      counts[values[i]]--;
      values[i] = placeOf(k);
      counts[values[i]] = (counts[values[i]] ?? 0) + 1;
    });
    this.page.show(this.layer);
  }

  save() {
    const strokes = this.done.map((edit) => edit.stroke), { origin, units } = scene;
    const content = { ...scene.edits, origin, units, added: Object.fromEntries(this.added), strokes };
    const href = URL.createObjectURL(new Blob([JSON.stringify(content)], { type: "application/json" }));
    element("a", { href, download: `${scene.edits.file.replace(/\.\w+$/, "")}.edits.json` }).click();
    this.saved = [...this.done];
    this.update("Saved. Give the file to kpconv apply, or to kpconv train --edits.");
  }

  update(message) {
    byId("undo").disabled = !this.done.length;
    byId("save").disabled = !this.isUnsaved;
    byId("edited").textContent = message;
  }
}

// Drags on a canvas become strokes while the lasso or the brush is chosen.
// `surface` has a `view`, `toView(x, y)`, `pixel` in the view's units, and `sketch(points, width)`.
function followStrokes(canvas, surface, onStroke) {
  let drawn = null;
  const tool = () => document.querySelector("#tools [aria-pressed=true]").id;
  const width = () => tool() === "brush" ? +byId("brush-size").value : 0;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button || event.shiftKey || !["lasso", "brush"].includes(tool())) return;
    event.stopImmediatePropagation();
    canvas.setPointerCapture(event.pointerId);
    drawn = [[event.offsetX, event.offsetY]];
  }, { capture: true });
  canvas.addEventListener("pointermove", (event) => {
    if (!drawn || Math.hypot(event.offsetX - drawn.at(-1)[0], event.offsetY - drawn.at(-1)[1]) < 3) return;
    drawn.push([event.offsetX, event.offsetY]);
    surface.sketch(drawn, width());
  });
  canvas.addEventListener("pointerup", () => {
    if (!drawn) return;
    const path = drawn.map(([x, y]) => surface.toView(x, y));
    surface.sketch(drawn = null);
    if (width() || path.length > 2) onStroke({ ...surface.view, path, radius: width() ? width() / 2 * surface.pixel : null });
  });
}

function drawSketch(pen, points, width) {
  if (!points) return;
  Object.assign(pen, { strokeStyle: "#ffffffb0", lineWidth: width || 2, lineCap: "round", lineJoin: "round" });
  pen.beginPath();
  points.forEach((point) => pen.lineTo(...point));
  if (!width) pen.closePath();
  pen.stroke();
}
