subdir('shm')
subdir('verbs')
