"""What calls to models use and cost, and the budgets that bound it. No I/O.

Before a call leaves, the most that it could cost is reserved. It is admitted if its input fits beside what is spent
and reserved, so a budget is passed by at most one call. Once it ends, what it used replaces the reservation.

    usage      the counts in a provider's reply
    replies    finding those in JSON, an event stream or a WebSocket
    estimates  the counts of a call that has not reported any
    prices     from counts to money
    costs      what is reserved for one call, and what it is charged
    accounts   whose budget a call draws on, and whether it fits
    checks     what a budget refuses since it could not count it

Money is counted in millionths of a US dollar.
"""
