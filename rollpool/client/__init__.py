"""The client: submitting rollouts to a broker, and reading their traces."""
