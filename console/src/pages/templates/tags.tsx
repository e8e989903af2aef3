import type { VNode } from "preact";
import { call, path } from "../../api/client";
import type { Tag } from "../../api/types";
import { shortId } from "../../lib/format";
import { useLoad } from "../../lib/load";
import { Button } from "../../ui/button";
import { type Fields, FormDialog, confirmFirst, openDialog } from "../../ui/dialog";
import { Field } from "../../ui/fields";
import { Card } from "../../ui/layout";
import { Table } from "../../ui/table";

const CURRENT = "default";

export function Tags({ api }: { api: string }): VNode | null {
  const tags = useLoad<Tag[]>(`${api}/tags`, 2000).data;
  if (!tags?.length) return null;
  const at = (tag: string): string => api + path`/tags/${tag}`;
  const act = (fields: Fields): Promise<void> => call("PUT", at(fields("tag")), { from: fields("from") });
  const dialog = (
    <FormDialog title="Add or move a tag" verb="Save" act={act}>
      <div class="pair">
        <Field label="Tag" hint={`Move ${CURRENT} to roll back.`}>
          <input name="tag" placeholder="v1" required />
        </Field>
        <Field label="To the version of">
          <select name="from">
            {tags.map(({ tag }) => (
              <option value={tag}>{tag}</option>
            ))}
          </select>
        </Field>
      </div>
    </FormDialog>
  );
  const remove = (tag: string): void =>
    confirmFirst("Remove", tag, "Sandboxes that were made from it stay.", () => call("DELETE", at(tag)));
  return (
    <Card
      title="Tags"
      aside={<Button label="Add or move a tag" icon="plus" look="bare" onClick={() => openDialog(dialog)} />}
    >
      <Table
        rows={tags}
        id={({ tag }) => tag}
        empty={null}
        columns={[
          ["Tag", ({ tag }) => <b class="clip">{tag}</b>, "wide"],
          ["Build", ({ build_id: id }) => <span class="mono">{shortId(id)}</span>],
          [
            "",
            ({ tag }) =>
              tag !== CURRENT && (
                <Button label="Remove" icon="trash" look="bare" onClick={() => remove(tag)} />
              ),
            "actions",
          ],
        ]}
      />
    </Card>
  );
}
