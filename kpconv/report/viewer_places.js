// Going to a place: the next doubtful one, or one that is typed or pasted.
"use strict";

const MOST_PINS = 20;

// A number may be plain, have commas between its thousands, or have a decimal comma.
const SPELLINGS = [
  [/-?\d+(\.\d+)?(e[-+]?\d+)?/g, (word) => +word],
  [/-?\d+(,\d{3})*(\.\d+)?/g, (word) => +word.replaceAll(",", "")],
  [/-?\d+(,\d+)?/g, (word) => +word.replace(",", ".")],
];

const toPage = (place) => place.map((value, a) => (value - scene.origin[a]) * scene.units[a]);
const isInside = (place) => toPage(place).every((value, a) =>
  value >= scene.corners[0][a] - 3 * scene.spacing && value <= scene.corners[1][a] + 3 * scene.spacing);

// The places within the cloud that a text may mean. A row of a report has other numbers too.
function placesIn(typed, isSwapped) {
  const box = typed.match(/--box((\s+\S+){4})/)?.[1].trim().split(/\s+/).map(Number);
  const named = typed.match(/\bx\W[^]*\by\W+[-\d.,]+(\W+z\W+[-\d.,]+)?/i)?.[0];
  const plain = named ?? typed.replace(/--box(\s+\S+){4}/, "").replace(/\S*[a-df-z_]\S*/gi, " ");
  for (const [pattern, read] of SPELLINGS) {
    const numbers = (plain.match(pattern) ?? []).map(read);
    const pairs = numbers.slice(1).map((second, k) => isSwapped ? [second, numbers[k]] : [numbers[k], second]);
    const isAlone = named || plain === typed;
    if (numbers.length === 3 && isAlone && isInside([...pairs[0], numbers[2]])) return [[...pairs[0], numbers[2]]];
    const inside = (numbers.length === 3 && isAlone && isInside(pairs[0]) ? [pairs[0]] : pairs).filter(isInside);
    if (inside.length === 1 || (inside.length && !box)) return inside;
  }
  return box ? [[(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]].filter(isInside) : [];
}

// Returns what there is to say, if it did not simply go there.
function goToTyped(page, typed) {
  const given = placesIn(typed, false), places = given.length ? given : placesIn(typed, true);
  if (places.length > 1) return "That could be several places. Give only x and y.";
  if (!places.length) {
    const end = (corner, a) => (corner[a] / scene.units[a] + scene.origin[a]).toFixed(scene.digits[a]);
    const [x, y] = [0, 1].map((a) => scene.corners.map((corner) => end(corner, a)).join(" to "));
    return `That is no place here: x runs from ${x}, and y from ${y}.`;
  }
  const place = toPage(places[0]), p = page.positions;
  let [best, nearest, nearestOfAll] = [-1, Infinity, Infinity];
  for (let i = 0; i < p.length / 3; i++) {
    const distance = Math.sqrt(place.reduce((sum, value, a) => sum + (p[3 * i + a] - value) ** 2, 0));
    nearestOfAll = Math.min(nearestOfAll, distance);
    if (distance < nearest && page.isShown(i)) [best, nearest] = [i, distance];
  }
  if (best < 0) return "Every point is hidden.";
  page.goTo(best);
  const away = `${+(nearest / scene.units[2]).toPrecision(2)} ${scene.unitNames[2]} away.`;
  return [
    given.length ? "" : "Read as y, then x.",
    nearest > nearestOfAll ? `The point there is hidden. The nearest that is shown is ${away}`
      : nearest > 3 * scene.spacing ? `There is no point there. The nearest is ${away}` : "",
  ].join(" ").trim();
}

function followPlaces(page) {
  let doubt = -1;
  byId("doubt").hidden = !scene.doubts.length;
  byId("doubt").onclick = () => page.goTo(...scene.doubts[doubt = (doubt + 1) % scene.doubts.length]);
  byId("go").onchange = () => {
    const typed = byId("go").value.trim(), message = typed && goToTyped(page, typed);
    Object.assign(byId("gone"), { hidden: !message, textContent: message });
  };
  byId("go").onkeydown = (event) => { if (event.key === "Enter") byId("go").onchange(); };
}

function drawPin(pen, x, y, rank) {
  const width = pen.measureText(rank).width + 8;
  pen.save();
  pen.fillStyle = "#ffffff";
  pen.fillRect(x - 0.5, y - 14, 1, 14);
  pen.fillRect(x - width / 2, y - 29, width, 15);
  pen.fillStyle = "#10141a";
  pen.fillText(rank, x - width / 2 + 4, y - 17);
  pen.restore();
}
