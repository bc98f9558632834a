// Lights each word of an answer while it is spoken.

export class Highlighter {
  #words = []; // with where each stands in the text
  #searched = 0;
  #lit;

  constructor(paragraph) {
    this.paragraph = paragraph;
  }

  add(words) {
    this.#words.push(...words.map((word) => ({ ...word })));
  }

  // `seconds` is null when nothing plays.
  show(seconds) {
    const text = this.paragraph.textContent;
    // Words come as they were written and in order, but may come before their text.
    for (const word of this.#words.filter((word) => word.at === undefined && word.start <= (seconds ?? -1))) {
      word.at = text.indexOf(word.text, this.#searched);
      if (word.at >= 0) this.#searched = word.at + word.text.length;
    }
    const spoken = seconds === null ? [] : this.#words.filter((word) => word.at >= 0 && word.start <= seconds);
    const word = spoken.at(-1);
    if (word === this.#lit) return;
    this.#lit = word;
    if (!word) return this.paragraph.replaceChildren(text);
    const mark = Object.assign(document.createElement("mark"), { textContent: word.text });
    this.paragraph.replaceChildren(text.slice(0, word.at), mark, text.slice(word.at + word.text.length));
  }
}
