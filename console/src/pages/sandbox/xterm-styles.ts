// xterm.js writes <style> elements and style attributes, both of which the content security policy
// forbids, and it has no option that covers them all. So the elements that it creates do the same
// through the CSS object model. Preact creates its own in another way.

const create = document.createElement.bind(document);

function styleStandIn(): HTMLElement {
  const [element, sheet] = [create("template"), new CSSStyleSheet()];
  document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
  element.remove = () => {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((other) => other !== sheet);
  };
  return Object.defineProperty(element, "textContent", { set: (css: string) => sheet.replaceSync(css) });
}

function setAttribute(this: HTMLElement, name: string, value: string): void {
  if (name === "style") this.style.cssText = value;
  else HTMLElement.prototype.setAttribute.call(this, name, value);
}

Object.assign(document, {
  createElement: (tag: string) =>
    tag === "style" ? styleStandIn() : Object.assign(create(tag), { setAttribute }),
});
