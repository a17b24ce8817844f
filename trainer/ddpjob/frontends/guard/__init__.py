"""`ddpjob.protect`: exact recovery for a loop that the script has written itself.

After a fault the script runs again from the top, and its guarded loops lead it back to where it was. `nest` keeps
track of those loops, `feeds` and `loaders` find an item again, and `notes` hold what the code on the way must see.
"""
