// Drags of the lasso and the brush, and the points that they take. data/strokes.py reads what is stored.
"use strict";

const EVERYWHERE = [-1e30, 1e30];
const ROUNDING = 2 ** -22;  // of float32, with room to spare

// Where a view sees a point: across, up, and how deep.
function project({ axes, eye, perspective }, x, y, z) {
  const [dx, dy, dz] = [x - eye[0], y - eye[1], z - eye[2]];
  const [u, v, depth] = axes.map(([a, b, c]) => dx * a + dy * b + dz * c);
  return perspective ? [u / depth, v / depth, depth] : [u, v, depth];
}

// data/strokes.py must cover the very same points.
function covered(outline, positions) {
  const { path, radius, depths, heights, box } = outline, rows = [];
  const [low, high] = [Math.min, Math.max].map((end) => [0, 1].map((a) => end(...path.map((p) => p[a]))));
  for (let i = 0; i < positions.length / 3; i++) {
    const z = positions[3 * i + 2];
    const [u, v, depth] = project(outline, positions[3 * i], positions[3 * i + 1], z);
    if (!(depth >= depths[0] && depth <= depths[1] && z >= heights[0] && z <= heights[1])) continue;
    if (u < low[0] - radius || u > high[0] + radius || v < low[1] - radius || v > high[1] + radius) continue;
    if (box && [0, 1].some((a) => positions[3 * i + a] < box[0][a] || positions[3 * i + a] > box[1][a])) continue;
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

function encodePositions(rows, positions) {
  const listed = new Float32Array(3 * rows.length), bytes = new Uint8Array(listed.buffer), parts = [];
  rows.forEach((i, k) => listed.set(positions.subarray(3 * i, 3 * i + 3), 3 * k));
  for (let k = 0; k < bytes.length; k += 8192) parts.push(String.fromCharCode(...bytes.subarray(k, k + 8192)));
  return btoa(parts.join(""));
}

function decodeBytes(text) {
  const packed = atob(text), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = packed.charCodeAt(i);
  return bytes;
}

// This page's points, as a page with another origin and other units would have them.
function inFrame({ origin, units }, positions) {
  if (`${[origin, units]}` === `${[scene.origin, scene.units]}`) return positions;
  return positions.map((value, k) => (value / scene.units[k % 3] + scene.origin[k % 3] - origin[k % 3]) * units[k % 3]);
}

// The rows of the `positions` that are among the encoded ones.
function findPositions(encoded, positions, tolerance) {
  const listed = new Float32Array(decodeBytes(encoded).buffer), squares = new Map(), rows = [];
  const slack = (value) => tolerance + ROUNDING * (Math.abs(value) + scene.radius);
  const square = (x, y) => Math.floor(x / scene.spacing) * 2 ** 24 + Math.floor(y / scene.spacing);
  for (let k = 0; k < listed.length; k += 3) {
    const [x, y] = [listed[k], listed[k + 1]];
    const corners = [-1, 1].flatMap((a) => [-1, 1].map((b) => square(x + a * slack(x), y + b * slack(y))));
    for (const key of new Set(corners)) (squares.get(key) ?? squares.set(key, []).get(key)).push(k);
  }
  for (let i = 0; i < positions.length / 3; i++) {
    const isSame = (k) => [0, 1, 2].every((a) => Math.abs(listed[k + a] - positions[3 * i + a]) <= slack(listed[k + a]));
    if (squares.get(square(positions[3 * i], positions[3 * i + 1]))?.some(isSame)) rows.push(i);
  }
  return rows;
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
