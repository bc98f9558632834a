// Keeps the lit word in view, or else the end of the conversation.
// It lets go when the reader scrolls away, and follows again once the reader is back.

import { byId } from "./view.js";

const list = byId("turns");
let following = true;
let lastTop = 0;

const litWord = () => list.querySelector("mark");
const isAtEnd = () => list.scrollHeight - list.scrollTop - list.clientHeight < 2;

function isInView(word) {
  const [inner, outer] = [word.getBoundingClientRect(), list.getBoundingClientRect()];
  return inner.top >= outer.top - 1 && inner.bottom <= outer.bottom + 1;
}

function noteScroll() {
  if (list.scrollTop === lastTop) return;
  const word = litWord();
  following = word ? isInView(word) : isAtEnd() || (following && list.scrollTop > lastTop);
  lastTop = list.scrollTop;
}

function follow() {
  noteScroll();
  const word = litWord();
  if (word && isInView(word)) following = true;
  else if (word && following) {
    list.scrollTop += word.getBoundingClientRect().top - list.getBoundingClientRect().top - list.clientHeight / 4;
  } else if (following) list.scrollTop = list.scrollHeight;
  lastTop = list.scrollTop;
}

export function followAgain() {
  following = true;
  lastTop = list.scrollTop;
}

// Leaves the list where it is, as after an earlier answer has been played again.
export function stay() {
  following = isAtEnd();
}

list.onscroll = noteScroll;
new MutationObserver(follow).observe(list, { childList: true, subtree: true });
new ResizeObserver(follow).observe(list);
