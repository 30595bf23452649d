// Corrections: the classes, the strokes that change them, and the file that data/edits.py reads.
"use strict";

const FIRST_FREE_CODE = 23, NOISE_CODES = [7, 18];
const counted = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;

function reassign({ values, counts }, i, place) {
  counts[values[i]]--;
  counts[values[i] = place] = (counts[place] ?? 0) + 1;
}

// As metrics.py has it, for the page's points.
function meanIoU({ truth, allowed, scored }, predicted, none) {
  const [hits, unions] = [0, 1].map(() => new Float64Array(none));
  const isScored = allowed.map((_, label) => scored.includes(label));
  truth.forEach((label, i) => {
    const place = predicted[i];
    if (label === allowed.length || place === none) return;
    if (isScored[label]) unions[label]++;
    if (isScored[label] && place === label) hits[label]++;
    else if (place < none && !allowed[label][place]) unions[place]++;
  });
  return scored.reduce((sum, place) => sum + hits[place] / (unions[place] || 1), 0) / scored.length;
}

class Corrections {
  // `layer` has a name for each of the file's classes, then one for no class, then the added ones.
  constructor(page, layer) {
    Object.assign(this, { page, layer, none: layer.names.length - 1, done: [] });
    this.codes = [...scene.classes.map(([, codes]) => codes), []];
    this.firstScore = scene.score && meanIoU(scene.score, layer.values, this.none);
    this.caption = byId("summary").textContent;
    byId("undo").onclick = () => this.undo();
    byId("save").onclick = () => this.save();
    byId("open").onclick = () => byId("edits-file").click();
    byId("edits-file").onchange = () => this.openFiles(byId("edits-file"));
    byId("add").onclick = () => this.addTyped(byId("new-name").value.trim());
    byId("new-name").onkeydown = (event) => { if (event.key === "Enter") byId("add").click(); };
    // A page cannot tell whether a download was finished or cancelled.
    onbeforeunload = (event) => { if (this.done.some((edit) => !edit.isOpened)) event.preventDefault(); };
    this.listClasses();
    this.update("");
  }

  listClasses() {
    const options = () => this.layer.names.map((name, k) => new Option(name, k));
    const [from, to] = [byId("from").value, byId("to").value];
    byId("from").replaceChildren(new Option("any shown", -1), ...options());
    byId("to").replaceChildren(...options().filter((_, k) => k !== this.none));
    if (from) byId("from").value = from;
    if (to) byId("to").value = to;
  }

  // The place of the class with that name, or else with that code of LAS; or -1.
  findClass(name, code) {
    const named = this.layer.names.findIndex((each, k) => each === name && k !== this.none);
    return named >= 0 || !(code < FIRST_FREE_CODE) ? named : this.codes.findIndex((codes) => codes.includes(code));
  }

  addClass(name, wanted) {
    const { layer } = this, taken = [...scene.codesInUse, ...this.codes.flat()];
    let code = wanted ?? FIRST_FREE_CODE;
    while (taken.includes(code) && !(scene.hasLasCodes && code < FIRST_FREE_CODE)) code = Math.max(code + 1, FIRST_FREE_CODE);
    layer.colors.push(scene.spareColors[(layer.names.length - this.none - 1) % scene.spareColors.length]);
    layer.counts[layer.names.push(name) - 1] = 0;
    this.codes.push([code]);
    this.listClasses();
    return layer.names.length - 1;
  }

  addTyped(name) {
    if (!name || name === this.layer.names[this.none]) return this.update("Give the new class a name of its own.");
    const plain = (text) => text.toLowerCase().replace(/[\s_-]+/g, "_");
    const usual = new Map(scene.usualCodes).get(plain(name));
    const spelt = this.layer.names.find((each) => plain(each) === plain(name)) ?? name;
    const known = this.findClass(spelt, scene.hasLasCodes ? usual : undefined);
    const place = known < 0 ? this.addClass(name, usual) : known;
    byId("to").value = place;
    this.update(`${this.layer.names[place]} ${known < 0 ? "has" : "is there already, with"} the code ${this.codes[place][0]}.`);
  }

  // `shape` is a view, a path on it, and a brush's radius or null.
  stroke(shape) {
    const { layer, page } = this, [from, to] = [+byId("from").value, +byId("to").value];
    if (byId("to").value === "") return this.update("Add a class first.");
    const places = [...layer.names.keys()].filter((k) => !layer.hidden[k] && (from < 0 || k === from));
    const takesNoise = from >= 0 && NOISE_CODES.includes(this.codes[from][0]);
    const outline = { ...shape, heights: page.heights }, within = covered(outline, page.positions);
    const meant = within.filter((i) => page.isShown(i) && places.includes(layer.values[i]));
    const rows = meant.filter((i) => takesNoise || !scene.kept[i]);
    const kept = meant.length > rows.length ? ` Left as noise or withheld: ${meant.length - rows.length}.` : "";
    if (!rows.length) return this.update(`The stroke took no points.${kept}`);

    // Where another layer hides points, their class alone does not say whether they were meant.
    const isByClass = scene.layers.every((other) => other === layer || !other.hidden.includes(true));
    outline.sources = isByClass ? places.map((k) => k === this.none ? null : layer.names[k]) : [];
    this.record(this.stored(rows, to, takesNoise, outline, within), rows);
    this.changed(`${counted(rows.length, "point")} ${rows.length === 1 ? "is" : "are"} now ${layer.names[to]}.${kept}`);
  }

  // On a thinned page, the outline and the points that it spared speak for those that are not here.
  stored(rows, to, takesNoise, outline, within) {
    const { positions } = this.page, { origin, units } = scene;
    const stroke = {
      target: this.layer.names[to], viewed: scene.edits.fingerprint, origin, units, tolerance: scene.spacing / 1000,
      taken: encodePositions(rows, positions), takes_noise: takesNoise,
    };
    if (!scene.isThinned) return stroke;
    const taken = new Set(rows), spared = encodePositions(within.filter((i) => !taken.has(i)), positions);
    const box = scene.corners.map((corner, end) => [0, 1].map((a) => corner[a] + (2 * end - 1) * stroke.tolerance));
    return { ...stroke, outline: { ...outline, box, spared } };
  }

  record(stroke, rows, isOpened = false) {
    this.done.push({ stroke, rows, isOpened, before: rows.map((i) => this.layer.values[i]) });
    const to = this.findClass(stroke.target);
    this.assign(rows, () => to);
  }

  undo() {
    const last = this.done.pop();
    if (last) this.assign(last.rows, (k) => last.before[k]);
    this.changed("");
  }

  assign(rows, placeOf) {
    const error = scene.layers.find((layer) => layer.name === "Error"), truth = scene.score?.truth;
    rows.forEach((i, k) => {
      const place = placeOf(k);
      reassign(this.layer, i, place);
      if (!error || !truth) return;
      const isScored = place !== this.none && scene.score.scored.includes(truth[i]);
      reassign(error, i, isScored ? +(place !== truth[i]) : 2);
    });
  }

  changed(message) {
    if (scene.score && this.layer.name === "Prediction") {
      const now = scene.score.miou + meanIoU(scene.score, this.layer.values, this.none) - this.firstScore;
      const corrected = `mIoU ${scene.isThinned ? "about " : ""}${now.toFixed(3)} as corrected, from`;
      byId("summary").textContent = this.done.length ? this.caption.replace("mIoU", corrected) : this.caption;
    }
    this.page.refresh();
    this.update(message);
  }

  save() {
    const classes = this.layer.names.map((name, k) => [name, this.codes[k]]);
    const content = {
      ...scene.edits,
      classes: Object.fromEntries(classes.slice(0, this.none)),
      added: Object.fromEntries(classes.slice(this.none + 1)),
      strokes: this.done.map((edit) => edit.stroke),
    };
    const href = URL.createObjectURL(new Blob([JSON.stringify(content)], { type: "application/json" }));
    element("a", { href, download: scene.editsName }).click();
    this.update(`Look for ${scene.editsName} in your downloads, and give it to kpconv apply, deliver or train.`);
  }

  async openFiles(input) {
    const messages = [];
    for (const file of [...input.files]) {
      const before = this.done.length;
      try {
        messages.push(`${file.name}: ${this.open(JSON.parse(await file.text()))}`);
      } catch {
        while (this.done.length > before) this.undo();
        messages.push(`${file.name} is damaged, or is not a file of edits.`);
      }
    }
    input.value = "";
    this.changed(messages.join(" "));
  }

  // Strokes with no point on this page are kept too, so that saving again loses none.
  open(edits) {
    if (edits.format_version > scene.edits.format_version) return "it has a later format version. Upgrade kpconv.";
    const isFirstFormat = edits.format_version === 1;
    if (isFirstFormat && edits.fingerprint !== scene.edits.fingerprint) {
      return `edits of format 1 open only in the page of ${edits.file}, as it was viewed.`;
    }
    const codes = new Map([...Object.entries(edits.classes), ...Object.entries(edits.added)]);
    const placeOf = (name) => name === null ? this.none : this.findClass(name, codes.get(name)[0]);
    const known = new Set(this.done.map(({ stroke }) => stroke.target + stroke.taken)), first = this.done.length;
    for (const saved of edits.strokes) {
      const to = placeOf(saved.target) < 0 ? this.addClass(saved.target, codes.get(saved.target)[0]) : placeOf(saved.target);
      const { target, ...firstOutline } = saved, outline = isFirstFormat ? firstOutline : saved.outline;
      const positions = inFrame(isFirstFormat ? edits : saved, this.page.positions);
      const find = (encoded) => isFirstFormat ? [] : findPositions(encoded, positions, saved.tolerance);
      const sources = outline?.sources.map(placeOf).filter((k) => k >= 0) ?? [];
      const within = outline ? covered(outline, positions) : [], spared = new Set(outline ? find(outline.spared) : []);
      const reached = within.filter((i) => !spared.has(i) && sources.includes(this.layer.values[i]));
      const rows = [...new Set([...find(saved.taken), ...reached])].filter((i) => saved.takes_noise || !scene.kept[i]);

      const named = outline && { ...outline, sources: sources.map((k) => k === this.none ? null : this.layer.names[k]) };
      const stroke = isFirstFormat ? this.stored(rows, to, false, named, within)
        : { ...saved, target: this.layer.names[to], outline: named };
      if (!known.has(stroke.target + stroke.taken)) this.record(stroke, rows, true);
    }
    const opened = this.done.slice(first), points = new Set(opened.flatMap((edit) => edit.rows)).size;
    return `opened ${counted(opened.length, "stroke")}, with ${counted(points, "point")} on this page.`;
  }

  update(message) {
    byId("undo").disabled = byId("save").disabled = !this.done.length;
    byId("edited").textContent = message;
  }
}
