lib_sources += files('bell_line.c', 'doorbell.c', 'foreign.c', 'meeting.c', 'ring.c', 'shm_lane.c', 'shm_setup.c', 'socket_owner.c')
