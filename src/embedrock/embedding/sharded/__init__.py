"""Tables spread over several processes, above the back end.

A rank cuts each of its bags into *shares*, one for each rank that holds some of the bag's rows (`requests`). Those
ranks answer with a weighted sum for each share (`serving`), and the first adds the sums up and divides. Gradients
travel the other way. All traffic goes through an `Exchange`, in three collectives a call whatever the number of tables.
"""
