// The page's controls. Every name from a file goes in through textContent, so it stays text.
"use strict";

const byId = (id) => document.getElementById(id);
const scene = JSON.parse(byId("scene").textContent);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
const text = (className, textContent) => element("span", { className, textContent });
const css = (rgb) => `rgb(${rgb})`;

function painted(className, background) {
  const made = text(className, "");
  made.style.background = background;
  return made;
}

async function unpack({ type, data }) {
  const stream = new Blob([decodeBytes(data)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new globalThis[type](await new Response(stream).arrayBuffer());
}

function colorOf(layer, i) {
  const values = layer.values;
  if (layer.kind === "rgb") return [values[3 * i], values[3 * i + 1], values[3 * i + 2]];
  if (layer.kind === "classes") return layer.colors[values[i]];
  const share = (values[i] - layer.low) / (layer.high - layer.low) || 0;
  return layer.colors[Math.round(Math.max(0, Math.min(1, share)) * (layer.colors.length - 1))];
}

function valueOf(layer, i) {
  if (layer.ids) return String(layer.ids[i]);
  if (layer.kind === "rgb") return colorOf(layer, i).join(", ");
  return layer.kind === "classes" ? layer.names[layer.values[i]] : layer.values[i].toFixed(3);
}

class Page {
  constructor(gl, positions) {
    Object.assign(this, { positions, chosen: -1, heights: EVERYWHERE });
    this.drawing = new Drawing(gl, positions);
    this.camera = new Camera(scene.radius);
    this.profile = new Profile(this);
    const editable = scene.layers.find((layer) => layer.name === scene.editable);
    this.corrections = editable && new Corrections(this, editable);
    byId("correcting").hidden = byId("lasso").hidden = byId("brush").hidden = !editable;
    this.buttons = scene.layers.map((layer) =>
      element("button", { textContent: layer.name, onclick: () => this.show(layer) }));
    byId("modes").append(...this.buttons);
    byId("size").oninput = byId("shading").oninput = onresize = () => this.redraw();
    byId("reset").onclick = () => this.redraw(this.camera.reset());
    byId("top").onclick = () => this.redraw(this.camera.reset(0, Math.PI / 2));
    followPlaces(this);
    byId("cut").oninput = () => this.cutAt(+byId("cut").value);
    byId("close-point").onclick = () => this.describe(-1);
    for (const button of byId("tools").children) button.onclick = () => this.takeTool(button.id);
    onkeydown = (event) => this.press(event);
    byId("controls").open = innerWidth > 640;
    followStrokes(gl.canvas, this, (shape) => this.corrections.stroke(shape));
    followGestures(gl.canvas, this.camera, () => this.redraw(), (event) => this.click(event),
      (x, y) => this.camera.focus(this.depthAt(x, y)));
    this.takeTool("move");
    this.show(scene.layers[0]);
  }

  takeTool(tool) {
    this.tool = tool;
    for (const button of byId("tools").children) button.setAttribute("aria-pressed", button.id === tool);
    byId("hint").textContent = byId(tool).title;
    if (this.isPainting) byId("correcting").open = true;
  }

  get isPainting() { return this.tool === "lasso" || this.tool === "brush"; }

  // A control keeps the keys that it has a use for, and the rest are shortcuts.
  press(event) {
    const { key, target } = event;
    if (target.matches("#new-name, #go")) return;
    if (event.ctrlKey || event.metaKey) {
      if (key.toLowerCase() !== "z") return;
      if (!event.shiftKey) this.corrections?.undo();
    } else if (key === "[" || key === "]") this.profile.step(key === "[" ? -1 : 1);
    else if (key.startsWith("Arrow") && target.matches("select, [type=range], [type=number]")) return;
    else if (this.camera.press(event)) this.redraw();
    else return;
    event.preventDefault();  // Or the browser would also undo what was last typed.
  }

  show(layer) {
    this.layer = layer;
    this.buttons.forEach((button, i) => button.setAttribute("aria-pressed", scene.layers[i] === layer));
    const scale = layer.kind !== "ramp" ? [] : [element("div", { className: "row" },
      text("value", layer.low.toFixed(2)),
      painted("ramp", `linear-gradient(to right, ${layer.colors.map(css)})`),
      text("value", layer.high.toFixed(2)))];
    byId("scale").replaceChildren(...scale);
    // Under a ramp or RGB, the legend is that of the last layer that had classes.
    this.listed = layer.kind === "classes" ? layer : this.listed;
    this.listClasses();
    this.recolor();
  }

  // Another layer's hidden classes are listed too, or they could not be shown again.
  listClasses() {
    const row = (layer, name, k) => element("label", {},
      element("input", {
        type: "checkbox",
        checked: !layer.hidden[k],
        oninput: (event) => this.recolor(layer.hidden[k] = !event.target.checked),
      }),
      ...(layer === this.layer ? [painted("swatch", css(layer.colors[k]))] : []),
      text("name", layer === this.listed ? name : `${layer.name}: ${name}`),
      text("value", (layer.counts[k] ?? 0).toLocaleString("en")));
    const rows = scene.layers.flatMap((layer) => layer.names.flatMap((name, k) =>
      (layer === this.listed && layer.counts[k]) || layer.hidden[k] ? [row(layer, name, k)] : []));
    byId("legend").hidden = !rows.length;
    byId("legend").replaceChildren(...rows);
  }

  recolor() {
    const { layer, positions } = this, rgba = this.rgba = new Uint8Array(4 * this.drawing.count);
    for (let i = 0; i < this.drawing.count; i++) {
      const color = colorOf(layer, i);
      for (let c = 0; c < 3; c++) rgba[4 * i + c] = color[c];
      rgba[4 * i + 3] = positions[3 * i + 2] <= this.heights[1] ? 255 : 0;
    }
    for (const { hidden, values } of scene.layers.filter((each) => each.hidden.includes(true))) {
      for (let i = 0; i < values.length; i++) if (hidden[values[i]]) rgba[4 * i + 3] = 0;
    }
    this.drawing.setColors(rgba);
    this.redraw();
  }

  cutAt(share) {
    const [low, high] = scene.heights;
    this.recolor(this.heights = share < 1 ? [EVERYWHERE[0], low + share * (high - low)] : EVERYWHERE);
  }

  // After the classes of points have changed. The colouring stays.
  refresh() {
    this.listClasses();
    this.recolor();
    this.describe(this.chosen, byId("note").textContent);
  }

  isShown(i) { return this.rgba[4 * i + 3] > 0; }

  placeOf(i) { return [...this.positions.subarray(3 * i, 3 * i + 3)]; }

  click(event) {
    if (this.isPainting) return;
    const isDouble = event.detail > 1 && this.chosen >= 0 && this.tool === "move";
    const i = isDouble ? this.chosen : this.drawing.pick(event.clientX, event.clientY);
    if (this.tool === "line") return i >= 0 && this.profile.addEnd(this.placeOf(i));
    if (isDouble) this.camera.target = this.placeOf(i);
    this.describe(i);
  }

  describe(i, note = "") {
    this.chosen = i;
    Object.assign(byId("note"), { hidden: !note, textContent: note });
    byId("point").hidden = i < 0;
    const rows = i < 0 ? [] : [
      ...this.placeOf(i).map((value, a) => [
        "xyz"[a], `${(value / scene.units[a] + scene.origin[a]).toFixed(scene.digits[a])} ${scene.unitNames[a]}`]),
      ...scene.layers.filter((layer) => layer.name !== "Height").map((layer) => [layer.name, valueOf(layer, i)]),
    ];
    byId("values").replaceChildren(...rows.map(
      ([name, value]) => element("div", { className: "row" }, text("name", name), text("value", value))));
    this.redraw();
  }

  goTo(i, note) {
    this.camera.target = this.placeOf(i);
    this.camera.distance = Math.min(this.camera.distance, 150 * scene.spacing);
    this.describe(i, note);
  }

  // How far ahead lies what is drawn around a place on the page; or else the camera's target.
  depthAt(x, y) {
    const { view } = this, drawn = this.drawing.drawnAround(x, y, 20);
    const depths = drawn.map(([i]) => project(view, ...this.placeOf(i))[2]).filter((depth) => depth > 0);
    return depths.sort((a, b) => a - b)[depths.length >> 1] ?? this.camera.distance;
  }

  // The 3D view, as a surface for strokes.
  get view() {
    const { axes, eye, farthest } = this.camera.view;
    return { axes, eye, perspective: true, depths: [1e-5 * farthest, EVERYWHERE[1]] };
  }
  get pixel() { return pixelAngle(); }
  toView(x, y) { return toDirection(x, y); }
  sketch(...sketched) {
    this.sketched = sketched;
    this.drawMarks();
  }

  redraw() {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => {
      const size = scene.spacing * 1.3 * 2 ** byId("size").value;
      this.drawing.draw({ ...this.camera.view, size, shading: byId("shading").checked });
      this.depth = this.depthAt(innerWidth / 2, innerHeight / 2);
      this.drawMarks();
      this.profile.draw();
      document.body.dataset.drawn = "true";
    });
  }

  // Over the cloud: the picked point, the profile's line, a review's places, a stroke, the scale bar and north.
  drawMarks() {
    const pen = penFor(byId("marks")), { turn } = this.camera;
    const seen = (places) => places.map((place) => project(this.view, ...place)).filter((uv) => uv[2] > 0).map(toScreen);
    const ends = seen(this.profile.ends);
    drawSketch(pen, ends, 2);
    for (const [x, y] of [...ends, ...seen(this.chosen < 0 ? [] : [this.placeOf(this.chosen)])]) {
      pen.beginPath();
      pen.arc(x, y, 8, 0, 2 * Math.PI);
      pen.stroke();
    }
    for (const [i, note] of scene.hasReview ? scene.doubts.slice(0, MOST_PINS).reverse() : []) {
      for (const [x, y] of seen([this.placeOf(i)])) drawPin(pen, x, y, parseInt(note));
    }
    const [x, y] = [innerWidth - 24, innerHeight - 20 - byId("profile").offsetHeight];
    const distance = this.depth, unit = scene.units[2], length = roundLength(110 * distance * pixelAngle() / unit);
    const bar = length * unit / (distance * pixelAngle());
    pen.fillRect(x - 36 - bar, y, bar, 3);
    pen.fillText(`${+length.toPrecision(1)} ${scene.unitNames[2]}`, x - 36 - bar, y - 5);
    const north = (reach) => [x - reach * Math.sin(turn), y - 8 - reach * Math.cos(turn)];
    drawSketch(pen, [north(-12), north(6)], 2);
    pen.fillText("N", north(15)[0] - 4, north(15)[1] + 4);
    drawSketch(pen, ...this.sketched ?? []);
  }
}

function alarm(message) {
  Object.assign(byId("alarm"), { hidden: false, textContent: message });
}

async function start() {
  const canvas = byId("cloud"), gl = canvas.getContext("webgl2", { antialias: false });
  if (!gl) return alarm("This browser has no WebGL 2. Draw a picture with --out x.png instead.");
  canvas.addEventListener("webglcontextlost", () =>
    alarm("The browser has taken WebGL away. Save your edits, then load the page again."));
  for (const layer of scene.layers) {
    Object.assign(layer, { values: await unpack(layer.values), ids: layer.ids && await unpack(layer.ids), hidden: [] });
  }
  scene.kept = await unpack(scene.kept);
  if (scene.score) scene.score.truth = await unpack(scene.score.truth);
  new Page(gl, await unpack(scene.positions));
}

start();
