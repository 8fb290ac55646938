from django.contrib.auth.views import LogoutView
from django.urls import path

from console.accounts import views
from console.accounts.access import for_admins, for_anyone, for_viewers

urlpatterns = [
    path("login/", for_anyone(views.LoginView.as_view()), name="login"),
    path("login/<int:user_id>/<slug:token>/", for_anyone(views.login_link), name="login-link"),
    path("logout/", for_viewers(LogoutView.as_view(), may_post=True), name="logout"),
    path("account/", for_viewers(views.account, may_post=True), name="account"),
    path("users/", for_admins(views.users), name="users"),
    path("users/new/", for_admins(views.edit_user), name="user-new"),
    path("users/<int:pk>/edit/", for_admins(views.edit_user), name="user-edit"),
    path("users/<int:pk>/delete/", for_admins(views.delete_user), name="user-delete"),
]
