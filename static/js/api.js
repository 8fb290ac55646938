const host = document.getElementById("api");

window.SwaggerUIBundle({
  domNode: host,
  url: host.dataset.description,
  deepLinking: false, // It puts a link inside each button, which screen readers cannot use.
  defaultModelsExpandDepth: -1,
  validatorUrl: null, // It would send the description to another host.
});
