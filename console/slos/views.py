from console.core.pages import BY_NAME, Listing, delete_view, edit_view
from console.slos.forms import SloForm
from console.slos.models import StoredSlo

_LISTING = Listing(search=("name", "objectives"), sorts=BY_NAME)

index = _LISTING.view("slos/index.html", StoredSlo.objects.all())
edit = edit_view(SloForm, noun="SLO")
delete = delete_view(StoredSlo, noun="SLO", back="slos")
