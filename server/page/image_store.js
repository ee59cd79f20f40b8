// The images of stored conversations. One photograph would fill localStorage, so they are kept in
// IndexedDB, each as a data URL under the key [conversation id, image id].

let opening = null;

function open() {
  opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("gander");
    request.onupgradeneeded = () => request.result.createObjectStore("images");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  return opening;
}

// Gives the result of the request that `use` makes, once all that it began is stored.
async function transact(mode, use) {
  const transaction = (await open()).transaction("images", mode);
  const request = use(transaction.objectStore("images"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

// Gives null for an image that is gone.
export async function loadImage(conversationId, id) {
  const url = await transact("readonly", (store) => store.get([conversationId, id])).catch(() => null);
  return url ?? null;
}

async function replace(conversationId, images) {
  const urls = await Promise.all(images.map((image) => image.url));
  await transact("readwrite", (store) => {
    const request = store.getAllKeys(IDBKeyRange.bound([conversationId], [conversationId, []]));
    request.onsuccess = () => {
      const stored = new Set(request.result.map(([, id]) => id));
      for (const [i, { id }] of images.entries())
        if (!stored.delete(id) && urls[i]) store.put(urls[i], [conversationId, id]);
      for (const id of stored) store.delete([conversationId, id]);
    };
    return request;
  });
}

let latest = Promise.resolve();

// Makes these the conversation's only images, after any earlier call's. Gives whether that worked.
export function saveImages(conversationId, images) {
  latest = latest.then(() => replace(conversationId, images)).then(() => true, () => false);
  return latest;
}
