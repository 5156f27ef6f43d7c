"""URL patterns of the context API."""

from django.urls import path

from context.api import contexts, messages, state, window

urlpatterns = [
    path("contexts", contexts.ContextsView.as_view()),
    path("contexts/<str:name>", contexts.ContextView.as_view()),
    path("contexts/<str:name>/rules", contexts.ContextRulesView.as_view()),
    path("contexts/<str:name>/sharing", contexts.ContextSharingView.as_view()),
    path("contexts/<str:name>/messages", messages.ContextMessagesView.as_view()),
    path("contexts/<str:name>/messages/<int:position>", messages.ContextMessageView.as_view()),
    path("contexts/<str:name>/state", state.ContextStateView.as_view()),
    path("contexts/<str:name>/state/<str:key>", state.StateValueView.as_view()),
    path("contexts/<str:name>/state/<str:key>/versions", state.StateVersionsView.as_view()),
    path("contexts/<str:name>/window", window.ContextWindowView.as_view()),
]
