// A slice of the cloud along a line, seen from the side and true to scale.
"use strict";

// A round length of at most `most`.
function roundLength(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [5, 2, 1].find((digit) => digit * power <= most * 1.0001);
}

// Sizes a canvas for the screen's pixels, and gives a clean pen that counts in the page's.
function penFor(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: "12px system-ui", fillStyle: "#e6e8eb", strokeStyle: "#e6e8eb" });
}

class Profile {
  constructor(page) {
    Object.assign(this, { page, ends: [], canvas: byId("slice") });
    byId("width").value = this.width = roundLength(12 * scene.spacing);
    byId("width").oninput = () => this.setWidth(+byId("width").value);
    byId("width").onchange = () => byId("width").value = this.width;
    byId("back").onclick = () => this.step(-1);
    byId("forward").onclick = () => this.step(1);
    byId("close-profile").onclick = () => {
      this.ends = [];
      this.cut();
    };
    this.canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const wanted = this.pixel * Math.exp(0.0015 * event.deltaY), at = this.toView(event.offsetX, event.offsetY);
      const pixel = Math.max(scene.spacing / 200, Math.min(scene.radius / 20, wanted));
      this.middle = this.middle.map((value, a) => at[a] + (value - at[a]) * pixel / this.pixel);
      Object.assign(this, { pixel, isZoomed: true });
      this.redraw();
    }, { passive: false });
    followStrokes(this.canvas, this, (shape) => page.corrections.stroke(shape));
    this.canvas.onpointerdown = () => Object.assign(this, { isPanning: true, travelled: 0 });
    this.canvas.onpointerup = this.canvas.onpointerleave = () => this.isPanning = false;
    this.canvas.onpointermove = ({ movementX, movementY }) => {
      if (!this.isPanning) return;
      this.travelled += Math.abs(movementX) + Math.abs(movementY);
      this.isZoomed ||= this.travelled >= 4;
      this.redraw(this.middle = [this.middle[0] - movementX * this.pixel, this.middle[1] + movementY * this.pixel]);
    };
    this.canvas.onclick = ({ offsetX, offsetY }) => {
      if (!page.isPainting && this.travelled < 4) page.describe(this.pick(offsetX, offsetY));
    };
  }

  // Anything but a length, as while one is being typed, leaves the slice as it is.
  setWidth(width) {
    if (!(width > 0)) return;
    this.width = Math.max(width, roundLength(scene.spacing));
    this.cut();
  }

  // The shown point nearest to a place on the canvas, within a few pixels; or -1.
  pick(x, y) {
    const [along, height] = this.toView(x, y);
    let [best, nearest] = [-1, 8 * this.pixel];
    for (const [i, u, v] of this.points) {
      const distance = Math.hypot(u - along, v - height);
      if (distance < nearest && this.page.isShown(i)) [best, nearest] = [i, distance];
    }
    return best;
  }

  addEnd(place) {
    this.ends = this.ends.length === 1 ? [this.ends[0], place] : [place];
    this.cut({ fit: true });
  }

  step(direction) {
    if (!this.view) return;
    this.ends = this.ends.map((end) => end.map((value, a) => value + direction * this.width * this.view.axes[2][a]));
    this.cut();
  }

  cut({ fit } = {}) {
    const [start, end] = this.ends, length = end ? Math.hypot(end[0] - start[0], end[1] - start[1]) : 0;
    byId("profile").hidden = !length;
    this.view = null;
    if (length) {
      const [cos, sin] = [0, 1].map((a) => (end[a] - start[a]) / length), p = this.page.positions;
      const axes = [[cos, sin, 0], [0, 0, 1], [-sin, cos, 0]], half = this.width / 2;
      this.view = { axes, eye: [start[0], start[1], 0], perspective: false, depths: [-half, half] };
      this.points = [];
      let [low, high] = [Infinity, -Infinity];
      for (let i = 0; i < p.length / 3; i++) {
        if (Math.abs((p[3 * i + 1] - start[1]) * cos - (p[3 * i] - start[0]) * sin) > half) continue;
        const [u, v] = project(this.view, p[3 * i], p[3 * i + 1], p[3 * i + 2]);
        this.points.push([i, u, v]);
        if (u >= 0 && u <= length) [low, high] = [Math.min(low, v), Math.max(high, v)];
      }
      if (fit || !this.isZoomed) {
        this.middle = [length / 2, (low + high) / 2 || 0];
        this.pixel = 1.1 * Math.max(length / this.canvas.clientWidth, (high - low) / this.canvas.clientHeight);
        this.isZoomed = false;
      }
    }
    this.page.redraw();
  }

  toView(x, y) {
    const { clientWidth, clientHeight } = this.canvas;
    return [this.middle[0] + (x - clientWidth / 2) * this.pixel, this.middle[1] - (y - clientHeight / 2) * this.pixel];
  }

  sketch(...sketched) {
    this.sketched = sketched;
    this.draw();
  }

  redraw() {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => this.draw());
  }

  draw() {
    if (!this.view) return;
    const pen = penFor(this.canvas), { clientWidth, clientHeight } = this.canvas, rgba = this.page.rgba;
    const [left, top] = this.toView(0, 0), [unit, base] = [scene.units[2], scene.origin[2]];
    const step = roundLength(90 * this.pixel / unit), digits = Math.max(0, -Math.floor(Math.log10(step)));
    const rule = (x, y, width, height, label) => {
      pen.fillStyle = "#383e48";
      pen.fillRect(x, y, width, height);
      pen.fillStyle = "#a4abb5";
      pen.fillText(`${label.toFixed(digits)} ${scene.unitNames[2]}`, x + 3, (y || clientHeight) - 3);
    };
    for (let z = Math.floor((top / unit + base) / step) * step, y; (y = (top - (z - base) * unit) / this.pixel) < clientHeight - 16; z -= step) {
      rule(0, y, clientWidth, 1, z);
    }
    const first = Math.max(0, Math.floor(left / unit / (2 * step)) * 2 * step);
    for (let along = first, x; (x = (along * unit - left) / this.pixel) < clientWidth; along += 2 * step) {
      rule(x, 0, 1, clientHeight, along);
    }
    for (const [i, u, v] of this.points) {
      if (!rgba[4 * i + 3]) continue;
      pen.fillStyle = css(rgba.subarray(4 * i, 4 * i + 3));
      pen.fillRect((u - left) / this.pixel - 1.5, (top - v) / this.pixel - 1.5, 3, 3);
      if (i === this.page.chosen) pen.strokeRect((u - left) / this.pixel - 6, (top - v) / this.pixel - 6, 12, 12);
    }
    drawSketch(pen, ...this.sketched ?? []);
  }
}
