from html.parser import HTMLParser


class Sent(HTMLParser):
    """What a browser would send of a page's forms."""

    def __init__(self, response):
        super().__init__()
        self.values, self._name = {}, None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if "disabled" in given or given.get("type") == "file":
            return
        if tag == "input" and ("checked" in given or given.get("type") not in ("checkbox", "radio")):
            self.values.setdefault(given["name"], []).append(given.get("value", "on" if "checked" in given else ""))
        elif tag in ("select", "textarea"):
            self._name = given["name"]
        elif tag == "option" and ("selected" in given or self._name not in self.values):
            self.values[self._name] = [given["value"]]

    def handle_data(self, text):
        if self.lasttag == "textarea" and self._name:
            self.values[self._name], self._name = ["\r\n".join(text.removeprefix("\n").splitlines())], None
