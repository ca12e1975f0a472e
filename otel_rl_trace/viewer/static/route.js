// The run, the view, its argument and the scope live in the URL's fragment.

export const config = JSON.parse(document.getElementById("config").textContent);

export function route() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const parameters = new URLSearchParams(query);
  return {
    name: path || "now",
    argument: parameters.get("id") ?? "",
    scope: parameters.get("scope") ?? config.scope,
    run: parameters.get("run") ?? "",
  };
}

export function href(name, argument = "", scope = route().scope, run = route().run) {
  return `#/${name}?${new URLSearchParams({ ...(run && { run }), scope, ...(argument && { id: argument }) })}`;
}
