// Buttons that copy.

// Browsers offer navigator.clipboard only over HTTPS or on localhost, and a server on a home network
// has neither.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!isCopied) throw new Error("The browser refused to copy.");
}

export function copyOnClick(button, getText) {
  const label = button.textContent;
  const tell = (outcome) => () => {
    button.textContent = outcome;
    setTimeout(() => (button.textContent = label), 1500);
  };
  button.addEventListener("click", () => copy(getText()).then(tell("Copied"), tell("Not copied")));
}
