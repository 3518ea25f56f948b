// Each device as a bar: a pale part for each share, filled as far as it is used.

import { byId, fromTemplate, make, setText, showList } from "./dom.js";
import { size } from "./format.js";

const title = (device) => (device.node ? `${device.node}/${device.name}` : device.name);
const total = (shares) => shares.reduce((sum, share) => sum + share.reserved_bytes, 0);

// Models that take turns hold nothing while they sleep, and are drawn only where they would fit.
function drawn(device) {
  const holding = device.shares.filter((share) => share.loaded || !share.on_demand);
  const shares = [...holding];
  for (const share of device.shares.filter((each) => !holding.includes(each))) {
    if (total(shares) + share.reserved_bytes <= device.memory_bytes) shares.push(share);
  }
  return { holding, shares };
}

function describe(share) {
  const reserved = size(share.reserved_bytes);
  if (!share.loaded) return `${reserved}, ${share.on_demand ? "on demand" : "not loaded"}`;
  return share.used_bytes ? `${size(share.used_bytes)} of ${reserved}` : reserved;
}

export function showDevices(devices, hues) {
  function update(element, device) {
    const { holding, shares } = drawn(device);
    const summary = `${size(total(holding))} of ${size(device.memory_bytes)} reserved`;
    setText(element.querySelector(".name"), title(device));
    setText(element.querySelector(".summary"), summary);
    const newPart = () => make("div", "share", make("div", ""));
    showList(element.querySelector(".bar"), shares, (share) => share.model, newPart, (part, share) => {
      part.classList.toggle("asleep", !share.loaded);
      part.style.setProperty("--hue", hues.get(share.model));
      part.style.width = `${(100 * share.reserved_bytes) / device.memory_bytes}%`;
      part.firstChild.style.width = `${Math.min(100, (100 * share.used_bytes) / share.reserved_bytes)}%`;
      part.title = `${share.model}: ${describe(share)}`;
    });
    const newItem = (share) => make("li", "", share.model, " ", make("span", "muted"));
    showList(element.querySelector(".legend"), device.shares, (share) => share.model, newItem, (item, share) => {
      item.style.setProperty("--hue", hues.get(share.model));
      setText(item.lastChild, describe(share));
    });
  }

  showList(byId("devices"), devices, title, () => fromTemplate("device"), update);
}
