"""URL patterns of the messaging API."""

from django.urls import path

from messaging.api import dead_letters, messages, subscriptions

urlpatterns = [
    path("messages", messages.MessagesView.as_view()),
    path("requests", messages.MessageRequestsView.as_view()),
    path("subscriptions", subscriptions.SubscriptionsView.as_view()),
    path("subscriptions/<str:name>", subscriptions.SubscriptionView.as_view()),
    path("subscriptions/<str:name>/pull", subscriptions.PullView.as_view()),
    path("subscriptions/<str:name>/release", subscriptions.ReleaseView.as_view()),
    path("subscriptions/<str:name>/ack", subscriptions.AckView.as_view()),
    path("subscriptions/<str:name>/nack", subscriptions.NackView.as_view()),
    path("subscriptions/<str:name>/extend", subscriptions.ExtendView.as_view()),
    path("dead-letters", dead_letters.DeadLettersView.as_view()),
    path("dead-letters/replay", dead_letters.ReplayManyView.as_view()),
    path("dead-letters/drop", dead_letters.DropManyView.as_view()),
    path("dead-letters/<int:letter_id>", dead_letters.DeadLetterView.as_view()),
    path("dead-letters/<int:letter_id>/replay", dead_letters.ReplayView.as_view()),
]
