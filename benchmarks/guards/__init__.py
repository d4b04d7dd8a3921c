"""The worker of the `ledgers` benchmark. It runs where only one of the libraries may be installed.

Each library's module has `guard(folder, lookup)`, which returns `refund(order, chat)`, set up as that library's
documentation advises for a payment.
"""
