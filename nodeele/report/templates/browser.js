// The segment browser. The user's text only ever becomes text nodes, and one page of it at a time.
"use strict";
(() => {
  const PAGE_SIZE = 20;
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const segmentIndices = data.names.map((_, index) => index);
  const formatNumber = (value) => value.toLocaleString("en");
  // Bidirectional isolates keep a right-to-left name from reordering the text around it.
  const isolateName = (name) => `\u2068${name}\u2069`;
  let pair, matches, page;

  function createElement(tag, className, ...children) {
    const node = document.createElement(tag);
    if (className) node.className = className;
    node.append(...children.filter(Boolean));
    return node;
  }

  // A packed text is its direction, and then each run's text and marks.
  const toPlainText = (packed) => packed.filter((_, offset) => offset % 2).join("");

  function renderText(packed, language) {
    const node = createElement("p", "sentence");
    Object.assign(node, { dir: packed[0], lang: language });
    for (let offset = 1; offset < packed.length; offset += 2) {
      const classes = Object.keys(data.classes).filter((bit) => packed[offset + 1] & bit);
      const names = classes.map((bit) => data.classes[bit]).join(" ");
      node.append(names ? createElement("span", names, packed[offset]) : packed[offset]);
    }
    return node;
  }

  // Search ignores letter case and accents.
  const normaliseText = (text) =>
    text.toLowerCase().normalize("NFD").replace(/[\u0300-\u036f\u0591-\u05c7\u064b-\u0652]/g, "").replaceAll("ς", "σ");
  const searchTexts = new Map();

  function getSearchText(index) {
    if (!searchTexts.has(index)) {
      const outputs = pair.systems.map((system) => data.outputs[index][system]);
      const texts = [data.sources[index], ...data.references[index], ...outputs];
      searchTexts.set(index, normaliseText(texts.map(toPlainText).join("\n")));
    }
    return searchTexts.get(index);
  }

  // Builds the search texts in small batches, so that the first search is fast.
  function indexSearchTexts(from) {
    segmentIndices.slice(from, from + 500).forEach(getSearchText);
    if (from + 500 < segmentIndices.length) setTimeout(indexSearchTexts, 0, from + 500);
  }

  const getFlags = (index) => pair.systems.flatMap((system) => data.flags[system][index] ?? []);
  const getHumanOutcome = (index) => Math.sign(pair.human[index] - 0.5);
  const getSystemNames = () => pair.systems.map((system) => isolateName(data.systems[system]));

  function renderOutput(index, side) {
    const system = pair.systems[side];
    const won = pair.outcomes[index] === 1 - 2 * side;
    const thousandths = side ? 1000 - pair.thousandths[index] : pair.thousandths[index];
    const remarks = [
      won && `the judge's choice, ${(thousandths / 10).toFixed(thousandths < 510 ? 1 : 0)}% sure`,
      getHumanOutcome(index) === 1 - 2 * side && "the humans' choice",
    ];
    const remark = createElement("span", "remark", remarks.filter(Boolean).join("; "));
    const flags = (data.flags[system][index] ?? []).map(([flag, detail]) =>
      createElement("p", "flag", createElement("b", "", flag), " ", createElement("bdi", "", detail)),
    );
    return createElement(
      "div",
      `output ${"ab"[side]}${won ? " won" : ""}`,
      createElement("h4", "", createElement("bdi", "", data.systems[system]), " ", remark),
      renderText(data.outputs[index][system], data.languages[index][1]),
      ...flags,
    );
  }

  function renderReasons(index) {
    const sides = [[], []];
    const attributions = pair.reasons[index];
    for (let offset = 0; offset < attributions.length; offset += 2) {
      const points = attributions[offset + 1] / 10;
      if (points) sides[+(points < 0)].push(`${data.groups[attributions[offset]]} ${Math.abs(points).toFixed(1)}`);
    }
    const parts = sides.map((item, side) => item.length && `for ${getSystemNames()[side]}: ${item.join(", ")}`);
    if (pair.outcomes[index] < 0) parts.reverse();
    const description = parts.filter(Boolean).join("; ");
    return description && createElement("p", "small reasons", `What drove it, in points, ${description}`);
  }

  function renderSegment(index) {
    const [source, target] = data.languages[index];
    const location = [`#${data.names[index]}`, data.genres[index], data.documents[index]];
    const ties = [pair.outcomes[index] === 0 && "a tie for the judge", getHumanOutcome(index) === 0 && "a tie for the humans"];
    const references = data.references[index].flatMap((text, offset) => [
      createElement("h4", "", offset ? `Reference ${offset + 1}` : "Reference"),
      renderText(text, target),
    ]);
    return createElement(
      "article",
      "segment",
      createElement("p", "place", [...location, ...ties].filter(Boolean).map(isolateName).join(" · ")),
      createElement(
        "div",
        "texts",
        createElement("div", "", createElement("h4", "", "Source"), renderText(data.sources[index], source)),
        createElement("div", "", ...references),
        renderOutput(index, 0),
        renderOutput(index, 1),
      ),
      renderReasons(index),
    );
  }

  // Replaces the options of a select and keeps its value. It is hidden below minCount options.
  function setOptions(id, choices, minCount = 2) {
    const select = byId(id);
    const before = select.value;
    select.replaceChildren();
    for (const [value, label] of choices) select.append(new Option(label, value));
    select.value = before;
    if (select.selectedIndex < 0) select.selectedIndex = 0;
    select.parentElement.hidden = choices.length < minCount;
  }

  const listDistinctOptions = (values) => [...new Set(values)].filter(Boolean).map((value) => [value, value]);

  function selectPair() {
    pair = data.pairs[byId("pair").value];
    searchTexts.clear();
    const [a, b] = getSystemNames();
    setOptions("decision", [["", "any"], [1, `${a} wins`], [-1, `${b} wins`], [0, "tie"]]);
    const kinds = listDistinctOptions(segmentIndices.flatMap(getFlags).map(([flag]) => flag));
    setOptions("flag", [["", "all segments"], ["*", "any flag"], ...kinds], 3);
    const judged = [["judged", "judged"], ["against", "against the judge"]];
    setOptions("human", [["", "all segments"], ...(Object.keys(pair.human).length ? judged : [])]);
    setOptions("order", [
      ["", "as in the test set"], ["a", `clearest for ${a}`], ["b", `clearest for ${b}`],
      ["close", "closest first"], ["long", "longest first"],
    ]);
    indexSearchTexts(0);
  }

  const SORT_KEYS = {
    a: (index) => -pair.thousandths[index],
    b: (index) => pair.thousandths[index],
    close: (index) => Math.abs(pair.thousandths[index] - 500),
    long: (index) => -(data.sources[index][1]?.length ?? 0),
  };

  function applyFilters() {
    const getValue = (id) => byId(id).value;
    const filters = ["decision", "genre", "languages", "document", "flag", "human"];
    const [decision, genre, languages, name, flag, human] = filters.map(getValue);
    const query = getValue("search").trim();
    const words = normaliseText(query).split(/\s+/).filter(Boolean);
    // A segment's name is its number, with its document before it where the numbers restart.
    const target = query.replace(/^#/, "");
    const isTargetSegment = (item) => item === target || item.endsWith(`:${target}`);
    const byName = /[#:]/.test(query) && data.names.some(isTargetSegment);
    matches = segmentIndices.filter(
      (index) =>
        (!decision || pair.outcomes[index] === +decision) &&
        (!genre || data.genres[index] === genre) &&
        (!languages || data.languages[index].join("-") === languages) &&
        (!name || data.documents[index] === name) &&
        (!flag || getFlags(index).some(([kind]) => flag === "*" || kind === flag)) &&
        (!human || (human === "judged" ? index in pair.human : getHumanOutcome(index) * pair.outcomes[index] < 0)) &&
        (byName ? isTargetSegment(data.names[index]) : words.every((word) => getSearchText(index).includes(word))),
    );
    const key = SORT_KEYS[getValue("order")];
    if (key) matches.sort((x, y) => key(x) - key(y));
    const formatOutcomeCount = (outcome) => formatNumber(matches.filter((index) => pair.outcomes[index] === outcome).length);
    const [a, b] = getSystemNames();
    byId("count").textContent = matches.length
      ? `${formatNumber(matches.length)} of ${formatNumber(segmentIndices.length)} segments: ${formatOutcomeCount(1)} to ${a}, ${formatOutcomeCount(-1)} to ${b}, ${formatOutcomeCount(0)} tied.`
      : "No segment matches.";
    showPage(0);
  }

  function showPage(target) {
    page = target;
    const pages = Math.ceil(matches.length / PAGE_SIZE);
    byId("list").replaceChildren(...matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map(renderSegment));
    byId("pager").hidden = pages < 2;
    byId("page").textContent = `Page ${formatNumber(page + 1)} of ${formatNumber(pages)}`;
    byId("previous").disabled = page === 0;
    byId("next").disabled = page + 1 >= pages;
  }

  const formatPairLabel = ({ systems }) => systems.map((system) => isolateName(data.systems[system])).join(" against ");
  setOptions("pair", data.pairs.map((item, offset) => [offset, formatPairLabel(item)]));
  setOptions("genre", [["", "all"], ...listDistinctOptions(data.genres)], 3);
  setOptions("languages", [["", "all"], ...listDistinctOptions(data.languages.map((item) => item.join("-")))], 3);
  setOptions("document", [["", "all"], ...listDistinctOptions(data.documents)], 3);
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("controls").addEventListener("input", (event) => {
    if (event.target.id === "pair") selectPair();
    applyFilters();
  });
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    byId(id).addEventListener("click", () => {
      showPage(page + step);
      byId("segments").scrollIntoView();
    });
  }
  byId("controls").hidden = false;
  selectPair();
  applyFilters();
})();
