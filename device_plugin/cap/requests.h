/* One call of ioctl, on its way from the program to the kernel. */
#pragma once

struct call {
    int fd;
    unsigned long request;
    void *argument;
    const void *caller;
};

/* Makes the call, and does what the cap must do before and after it. */
int serve(struct call call);

/* Passes it to the next definition of ioctl. */
int forward(struct call call);
