"""The engine whose tables are spread over several processes, or *ranks*.

A rank cuts each of its bags into *shares*, one for each rank that holds some of the bag's rows. Those ranks answer
with a weighted sum for each share, and the first rank adds the sums up and applies the combiner. Gradients travel the
other way. A lookup and an update take three collectives each, whatever the number of tables.
"""
