from django.urls import path

from console.accounts.access import for_admins, for_anyone, for_operators, for_viewers
from console.gateways import views

urlpatterns = [
    path("", for_viewers(views.index), name="gateways"),
    path("new/", for_operators(views.edit), name="gateway-new"),
    path("sync/", for_anyone(views.sync_instance), name="gateway-sync"),
    path("<int:pk>/", for_viewers(views.detail), name="gateway"),
    path("<int:pk>/edit/", for_operators(views.edit), name="gateway-edit"),
    path("<int:pk>/delete/", for_admins(views.delete), name="gateway-delete"),
    path("<int:pk>/token/", for_admins(views.token), name="gateway-token"),  # It can fetch the targets' keys.
    path("<int:pk>/keys/", for_admins(views.add_key), name="gateway-key"),
    path("keys/<int:pk>/remove/", for_admins(views.remove_key), name="gateway-key-remove"),
    path("<int:pk>/run/", for_operators(views.save_traffic), name="gateway-run"),
    path("<int:pk>/tune/", for_operators(views.tune), name="gateway-tune"),
    path("<int:pk>/cache/", for_admins(views.cache), name="gateway-cache"),  # It sends prompts to another host.
    path("previews/new/", for_operators(views.new_preview), name="preview-new"),
    path("previews/<int:pk>/", for_operators(views.preview), name="preview"),  # It shows prompts.
    path("shifts/new/", for_operators(views.new_shift), name="shift-new"),
    path("shifts/<int:pk>/", for_viewers(views.shift), name="shift"),
]
