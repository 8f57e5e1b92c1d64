wrapper_sources += files('connection.c', 'direct.c', 'listener.c', 'handshake.c')
