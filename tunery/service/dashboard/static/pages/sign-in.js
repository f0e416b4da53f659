import { signIn } from "../lib/api.js";
import { useAction } from "../lib/loading.js";
import { html, useState } from "../lib/ui.js";
import { Heading } from "../parts/basics.js";
import { Field } from "../parts/field.js";

export function SignIn() {
  const [token, setToken] = useState("");
  const { run, error } = useAction();
  const submit = (event) => (event.preventDefault(), run(() => signIn(token.trim())));
  return html`<form class="card narrow" onSubmit=${submit}>
    <${Heading} title="Sign in" />
    <${Field} label="Token" type="password" autocomplete="current-password" autofocus required
      value=${token} onChange=${setToken} problem=${error?.message}
      hint="The server's TUNERY_TOKEN or TUNERY_READ_TOKEN. This browser keeps it until you sign out." />
    <button class="primary">Sign in</button>
  </form>`;
}
