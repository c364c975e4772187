"""The three model APIs, each translated to and from one message form: OpenAI chat."""
