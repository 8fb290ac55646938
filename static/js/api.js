const host = document.getElementById("api");

window.SwaggerUIBundle({
  domNode: host,
  url: host.dataset.description,
  deepLinking: true,
  defaultModelsExpandDepth: -1,
  validatorUrl: null, // It would send the description to another host.
});
