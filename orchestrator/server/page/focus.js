// Keeps the keyboard's focus in its card when the focused control is disabled, hidden or removed.

const isUsable = (element) => !element.disabled && element.getClientRects().length > 0;
const touch = matchMedia("(pointer: coarse)"); // there, a focused field would open the keyboard

let focused, card;

function rescue() {
  if (!focused || isUsable(focused)) return;
  const choices = [".activity", ...(touch.matches ? [] : ["textarea, input"]), ".primary", "button"];
  const heir = choices.flatMap((choice) => [...card.querySelectorAll(choice)]).find(isUsable);
  focused = null;
  heir?.focus({ preventScroll: true });
}

export function keepFocus() {
  addEventListener("focusin", ({ target }) => {
    card = target.closest(".card");
    focused = card && target;
  });
  addEventListener("focusout", ({ target }) => {
    queueMicrotask(() => {
      if (focused === target && isUsable(target) && document.activeElement !== target) focused = null; // the reader left it
    });
  });
  const changes = { subtree: true, childList: true, attributeFilter: ["disabled", "hidden"] };
  new MutationObserver(rescue).observe(document.body, changes);
}
