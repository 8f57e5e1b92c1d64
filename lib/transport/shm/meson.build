lib_sources += files('doorbell.c', 'foreign.c', 'ring.c', 'shm_lane.c', 'shm_setup.c', 'socket_owner.c')
