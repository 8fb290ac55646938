from django.urls import path

from console.accounts.access import for_admins, for_operators, for_viewers
from console.alerts import views

urlpatterns = [
    path("", for_viewers(views.index), name="alerts"),
    path("<int:pk>/", for_viewers(views.detail), name="alert"),
    path("silences/new/", for_operators(views.new_silence), name="silence-new"),
    path("silences/<int:pk>/end/", for_operators(views.end_silence), name="silence-end"),
    path("receivers/", for_admins(views.list_receivers), name="receivers"),
    path("receivers/deliveries/", for_admins(views.list_deliveries), name="deliveries"),
    path("receivers/new/", for_admins(views.edit_receiver), name="receiver-new"),
    path("receivers/<int:pk>/edit/", for_admins(views.edit_receiver), name="receiver-edit"),
    path("receivers/<int:pk>/test/", for_admins(views.try_receiver), name="receiver-test"),
    path("receivers/<int:pk>/delete/", for_admins(views.delete_receiver), name="receiver-delete"),
]
