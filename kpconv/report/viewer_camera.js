// A camera that orbits a target with z up, and the gestures that move it.
"use strict";

class Camera {
  constructor(radius) {
    this.radius = radius;
    this.reset();
  }

  reset(turn = 0.5, tilt = 0.7) {
    const distance = 2.7 * this.radius * Math.max(1, innerHeight / innerWidth);
    Object.assign(this, { turn, tilt, distance, target: [0, 0, 0] });
  }

  // Moves the target along the line of sight. The picture stays as it is.
  focus(depth) {
    const ahead = this.axes[2];
    this.target = this.target.map((value, i) => value + (depth - this.distance) * ahead[i]);
    this.distance = depth;
  }

  // To the right, up and ahead.
  get axes() {
    const [cos, sin] = [Math.cos(this.turn), Math.sin(this.turn)];
    const [level, steep] = [Math.cos(this.tilt), Math.sin(this.tilt)];
    return [[cos, -sin, 0], [sin * steep, cos * steep, level], [sin * level, cos * level, -steep]];
  }

  get view() {
    const axes = this.axes, eye = this.target.map((value, i) => value - this.distance * axes[2][i]);
    return { axes, eye, farthest: this.distance + 4 * this.radius };
  }

  orbit(dx, dy) {
    this.turn += 0.006 * dx;
    this.tilt = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, this.tilt + 0.006 * dy));
  }

  pan(dx, dy) {
    const [right, up] = this.axes, step = 2 * this.distance / (FOCAL_LENGTH * innerHeight);
    this.target = this.target.map((value, i) => value + step * (dy * up[i] - dx * right[i]));
  }

  // What lies under `towards`, a direction on the screen from its middle, stays there.
  zoom(factor, towards = [0, 0]) {
    const before = this.distance, [right, up] = this.axes;
    this.distance = Math.max(1e-3 * this.radius, Math.min(50 * this.radius, before * factor));
    this.target = this.target.map((value, i) =>
      value + (before - this.distance) * (towards[0] * right[i] + towards[1] * up[i]));
  }

  // Arrows pan, or with shift orbit; plus and minus zoom. False for any other key.
  press({ key, shiftKey }) {
    const [dx, dy] = { ArrowLeft: [30, 0], ArrowRight: [-30, 0], ArrowUp: [0, 30], ArrowDown: [0, -30] }[key] ?? [];
    const factor = { "+": 0.8, "=": 0.8, "-": 1.25 }[key];
    if (factor) this.zoom(factor);
    else if (dx === undefined) return false;
    else if (shiftKey) this.orbit(dx, dy);
    else this.pan(dx, dy);
    return true;
  }
}

// The direction of a place on the page, as across and up over ahead; and the reverse.
const pixelAngle = () => 2 / (FOCAL_LENGTH * innerHeight);
const toDirection = (x, y) => [(x - innerWidth / 2) * pixelAngle(), (innerHeight / 2 - y) * pixelAngle()];
const toScreen = ([u, v]) => [innerWidth / 2 + u / pixelAngle(), innerHeight / 2 - v / pixelAngle()];

function followGestures(canvas, camera, onMove, onClick, onZoom) {
  const fingers = new Map();
  let travelled = 0;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    fingers.set(event.pointerId, event);
    travelled = 0;
  };
  canvas.onpointermove = (event) => {
    const last = fingers.get(event.pointerId);
    if (!last) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    const other = [...fingers.values()].find((finger) => finger !== last);
    if (other) {
      const span = (to) => Math.hypot(to.clientX - other.clientX, to.clientY - other.clientY) || 1;
      camera.zoom(span(last) / span(event));
      camera.pan(dx / 2, dy / 2);
    } else if (event.buttons > 1 || event.shiftKey) camera.pan(dx, dy);
    else camera.orbit(dx, dy);
    travelled += Math.abs(dx) + Math.abs(dy);
    fingers.set(event.pointerId, event);
    onMove();
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => fingers.delete(event.pointerId);
  canvas.onclick = (event) => travelled < 4 && onClick(event);
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    onZoom(event.clientX, event.clientY);
    camera.zoom(Math.exp(event.deltaY * (event.deltaMode ? 0.04 : 0.0015)), toDirection(event.clientX, event.clientY));
    onMove();
  }, { passive: false });
}
