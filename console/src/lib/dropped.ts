/** A file with its path from where it was dropped. An empty folder has no file. */
export interface Dropped {
  path: string;
  file?: File;
}

async function childrenOf(folder: FileSystemDirectoryEntry): Promise<FileSystemEntry[]> {
  const [reader, all] = [folder.createReader(), [] as FileSystemEntry[]];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((resolve, reject) =>
      reader.readEntries(resolve, reject),
    );
    if (!batch.length) return all;
    all.push(...batch);
  }
}

async function walk(entry: FileSystemEntry): Promise<Dropped[]> {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) {
    return [
      {
        path,
        file: await new Promise((resolve, reject) => (entry as FileSystemFileEntry).file(resolve, reject)),
      },
    ];
  }
  const children = await childrenOf(entry as FileSystemDirectoryEntry);
  return children.length ? (await Promise.all(children.map(walk))).flat() : [{ path }];
}

/** Call it during the event, after which the browser empties the transfer. */
export async function dropped({ dataTransfer }: DragEvent): Promise<Dropped[]> {
  const entries = [...(dataTransfer?.items ?? [])].flatMap((item) => item.webkitGetAsEntry() ?? []);
  return (await Promise.all(entries.map(walk))).flat();
}
