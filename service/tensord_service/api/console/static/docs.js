// The API reference, in Swagger UI.

const dark = matchMedia("(prefers-color-scheme: dark)");
const applyTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", applyTheme);
applyTheme();

const spec = await (await fetch("openapi.json")).json();
// Without a server, "Try it out" would drop a proxy's path prefix.
spec.servers = [{ url: location.origin + location.pathname.replace(/\/docs$/, "") }];

// The ops start collapsed: there are so many that listing them takes seconds and hides the other routes.
const collapsed = { docExpansion: "none", defaultModelsExpandDepth: 0 };
const ui = SwaggerUIBundle({ spec, dom_id: "#reference", deepLinking: true, validatorUrl: null, ...collapsed });
for (const tag of ["programs", "tensors", "service"]) ui.layoutActions.show(["operations-tag", tag], true);
