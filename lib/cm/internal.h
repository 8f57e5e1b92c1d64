/* What the layers above need from the connection manager beyond its public calls. */
#pragma once

/*
 * Closes every device that no id and no rdma_get_devices() list uses. The next use opens it again,
 * with the credentials of that time. Call it only when nothing made on such a device is left.
 */
void cm_close_idle_devices(void);
