; Stands in for Seatbelt's vocabulary, so that any other name is an error. Each rule prints as one line.
(define (name-each names make) (for-each (lambda (name) (eval (list 'define name (make name)) here)) names))
(define here (current-environment))

(name-each
  '(default appleevent-send file-clone file-ioctl file-link file-map-executable file-mount file-read* file-read-data
    file-read-metadata file-unmount file-write* file-write-create file-write-data file-write-unlink
    iokit-get-properties iokit-open ipc-posix-sem ipc-posix-shm-read-data ipc-posix-shm-write-create
    ipc-posix-shm-write-data job-creation lsopen mach-lookup mach-priv-host-port mach-priv-task-port mach-task-name
    network-bind network-inbound network-outbound nvram* process-exec process-fork process-info* pseudo-tty signal
    sysctl-read sysctl-write system-fcntl system-socket user-preference-write
    ipc-posix-shm* ipc-posix-shm-read* ipc-sysv-sem ipc-sysv-shm syscall-unix
    AF_UNIX message same-sandbox self tcp unix-socket)
  (lambda (name) (list 'quote name)))

(name-each
  '(extension fcntl-command global-name ioctl-command iokit-registry-entry-class ipc-posix-name literal local
    path-literal regex remote require-all require-any socket-domain subpath sysctl-name sysctl-name-prefix target
    ipc-posix-name-prefix local-name syscall-number with xpc-service-name-prefix)
  (lambda (name) `(lambda (first . rest) (cons ',name (cons first rest)))))

(name-each '(allow deny version) (lambda (name) `(lambda parts (write (cons ',name parts)) (newline))))

; The test binds each parameter's name, so one that is missing is an error too.
(define (name-of key) (string->symbol (string-append "value-" key)))
(define (bind key) (eval (list 'define (name-of key) (string-append "/" key)) here))
(define (param key) (eval (name-of key) here))
