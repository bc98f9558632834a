// Lights each word of an answer while it is spoken, at the place in the text that the server gives.

const letters = (text) => text.normalize("NFKC").replace(/[^\p{L}\p{N}]/gu, "");

export class Highlighter {
  #words = [];
  #lit;

  constructor(paragraph) {
    this.paragraph = paragraph;
  }

  get isLit() {
    return Boolean(this.#lit);
  }

  add(words) {
    this.#words.push(...words.filter((word) => word.text_end));
    if (words.length) this.paragraph.ariaLive = "off"; // or a screen reader would read it again at every word
  }

  show(seconds) {
    const word = this.#words.findLast(({ start }) => start <= seconds);
    if (!word || word === this.#lit) return;
    const characters = Array.from(this.paragraph.textContent); // the server counts code points
    if (word.text_end > characters.length) return; // its text has yet to come
    const part = (start, end) => characters.slice(start, end).join("");
    const written = part(word.text_start, word.text_end);
    // If a stage rewrote the text before it was spoken, the places are in a text that the page does not have.
    if (letters(written) !== letters(word.text) && !/[<&]/.test(written)) return this.clear();
    const mark = Object.assign(document.createElement("mark"), { textContent: written });
    this.paragraph.replaceChildren(part(0, word.text_start), mark, part(word.text_end));
    this.#lit = word;
  }

  clear() {
    if (this.#lit) this.paragraph.replaceChildren(this.paragraph.textContent);
    this.#lit = null;
  }
}
