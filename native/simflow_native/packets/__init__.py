"""The packet engine: queues, a shared buffer, ECN, PFC, loss and congestion control.

Times are in nanoseconds and rates in bytes a nanosecond. Events fall on whole nanoseconds, but a
port keeps the fraction at which it falls idle, so its rate is exact.
"""
