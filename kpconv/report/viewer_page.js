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
  const packed = atob(data), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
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
  if (layer.kind === "rgb") return colorOf(layer, i).join(", ");
  return layer.kind === "classes" ? layer.names[layer.values[i]] : layer.values[i].toFixed(3);
}

class Page {
  constructor(gl, positions) {
    this.positions = positions;
    this.drawing = new Drawing(gl, positions);
    this.camera = new Camera(scene.radius);
    this.chosen = -1;
    this.buttons = scene.layers.map((layer) =>
      element("button", { textContent: layer.name, onclick: () => this.show(layer) }));
    byId("modes").append(...this.buttons);
    byId("size").oninput = byId("shading").oninput = onresize = () => this.redraw();
    byId("reset").onclick = () => this.redraw(this.camera.reset());
    byId("top").onclick = () => this.redraw(this.camera.reset(0, Math.PI / 2));
    followGestures(gl.canvas, this.camera, () => this.redraw(), (event) => this.choose(event));
    this.show(scene.layers[0]);
  }

  show(layer) {
    this.layer = layer;
    this.buttons.forEach((button, i) => button.setAttribute("aria-pressed", scene.layers[i] === layer));
    const scale = layer.kind !== "ramp" ? [] : [element("div", { className: "row" },
      text("value", layer.low.toFixed(2)),
      painted("ramp", `linear-gradient(to right, ${layer.colors.map(css)})`),
      text("value", layer.high.toFixed(2)))];
    byId("scale").replaceChildren(...scale);
    // Under a ramp or RGB, the legend still hides the classes of the last layer that had some.
    this.sieve = layer.kind === "classes" ? layer : this.sieve;
    this.listClasses();
    this.recolor();
  }

  listClasses() {
    const sieve = this.sieve;
    byId("legend").hidden = !sieve;
    const rows = (sieve?.names ?? []).map((name, k) => sieve.counts[k] && element("label", {},
      element("input", {
        type: "checkbox",
        checked: !sieve.hidden[k],
        oninput: (event) => this.recolor(sieve.hidden[k] = !event.target.checked),
      }),
      ...(sieve === this.layer ? [painted("swatch", css(sieve.colors[k]))] : []),
      text("name", name),
      text("value", sieve.counts[k].toLocaleString("en"))));
    byId("legend").replaceChildren(...rows.filter(Boolean));
  }

  recolor() {
    const { layer, sieve } = this, rgba = new Uint8Array(4 * this.drawing.count);
    for (let i = 0; i < this.drawing.count; i++) {
      const color = colorOf(layer, i);
      for (let c = 0; c < 3; c++) rgba[4 * i + c] = color[c];
      rgba[4 * i + 3] = sieve?.hidden[sieve.values[i]] ? 0 : 255;
    }
    this.drawing.setColors(rgba);
    this.redraw();
  }

  choose(event) {
    const isDouble = event.detail > 1 && this.chosen >= 0;
    const i = this.chosen = isDouble ? this.chosen : this.drawing.pick(event.clientX, event.clientY);
    byId("point").hidden = i < 0;
    if (i >= 0) {
      const place = [...this.positions.subarray(3 * i, 3 * i + 3)];
      const rows = [
        ...place.map((value, a) => ["xyz"[a], (value / scene.units[a] + scene.origin[a]).toFixed(3)]),
        ...scene.layers.filter((layer) => layer.name !== "Height")
          .map((layer) => [layer.name, valueOf(layer, i)]),
      ];
      byId("point").replaceChildren(element("h2", { textContent: "Point" }), ...rows.map(
        ([name, value]) => element("div", { className: "row" }, text("name", name), text("value", value))));
      if (isDouble) this.camera.target = place;
    }
    this.redraw();
  }

  redraw() {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => {
      const size = scene.spacing * 1.3 * 2 ** byId("size").value;
      this.drawing.draw({ ...this.camera.view, size, shading: byId("shading").checked, chosen: this.chosen });
      document.body.dataset.drawn = "true";
    });
  }
}

async function start() {
  const gl = document.querySelector("canvas").getContext("webgl2", { antialias: false });
  if (!gl) {
    byId("summary").textContent = "This browser has no WebGL 2. Draw a picture with --out x.png instead.";
    return;
  }
  for (const layer of scene.layers) Object.assign(layer, { values: await unpack(layer.values), hidden: [] });
  new Page(gl, await unpack(scene.positions));
}

start();
