from django.urls import path

from console.accounts.access import for_viewers
from console.tokens import views

urlpatterns = [
    path("", for_viewers(views.index, may_post=True), name="tokens"),
    path("<int:pk>/revoke/", for_viewers(views.revoke, may_post=True), name="token-revoke"),
]
