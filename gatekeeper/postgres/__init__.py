"""PostgreSQL's protocol, as far as a login and a cancellation need it. What follows a login is relayed unread."""
