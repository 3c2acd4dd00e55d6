"""The engine whose tables are spread over several processes, or *ranks*.

A rank cuts its batch into shares (see `backends.sharding`), and sends each owner of rows a *question*. The owner
answers, and keeps the question under its *ticket*, so that the update sends only gradients. A lookup takes at most
three collectives and an update two, whatever the number of tables.
"""
