// The images that go with the next message. They can be chosen, pasted or dropped.

import { byId, make, showList } from "./dom.js";
import { picture } from "./transcript.js";

let images = []; // each has a name, and its content as a data URL

export const attached = () => images;

function newThumbnail(image) {
  const button = make("button", "", picture(image));
  button.type = "button";
  button.ariaLabel = button.title = `Remove ${image.name}`;
  button.addEventListener("click", () => setAttached(images.filter((each) => each !== image)));
  return button;
}

export function setAttached(list) {
  images = list;
  showList(byId("attachments"), images, (image) => image, newThumbnail);
  byId("chat").dispatchEvent(new Event("change"));
}

function attach(files) {
  for (const file of [...files].filter((each) => each.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.addEventListener("load", () => setAttached([...images, { name: file.name, url: reader.result }]));
    reader.readAsDataURL(file);
  }
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = ""; // or the same file could not be chosen again
});
byId("message").addEventListener("paste", ({ clipboardData }) => attach(clipboardData.files));
byId("chat").addEventListener("dragover", (event) => event.preventDefault());
byId("chat").addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
});
